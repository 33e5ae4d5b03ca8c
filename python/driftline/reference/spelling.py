"""The reference's tokenizer, for the check of a server. src/backends/http is the other end."""

import re
from collections import defaultdict
from typing import Any

import torch

from driftline.reference import media, samples
from driftline.reference.loading import Model

Message = dict[str, Any]
# Among more tokens than this with one spelling, some would fit any log-probability by chance.
_MOST_NAMESAKES = 4
_SHOWN_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level tokenizers write the other bytes as the letters from U+0100 on.
_HIDDEN_BYTES = dict(enumerate(sorted(set(range(256)) - set(_SHOWN_BYTES)), 256))


def vocabulary_size(model: Model) -> int:
    tables = (m.num_embeddings for m in model.module.modules() if isinstance(m, torch.nn.Embedding))
    return int(model.setting("vocab_size") or next(tables, 0))


def made_up_ids(model: Model, text: str, length: int, seed: int) -> list[int]:
    if (tokenizer := media.tokenizer(model, needed=False)) is not None:
        return list(tokenizer(text)["input_ids"][:length])
    return samples.token_ids(model, (length,), torch.Generator().manual_seed(seed)).tolist()


def encode_text(model: Model, text: str) -> Message:
    """Empty if the reference has no tokenizer."""
    tokenizer = media.tokenizer(model, needed=False)
    return (
        {}
        if tokenizer is None
        else {"ids": tokenizer(text)["input_ids"], **_marks(model, tokenizer)}
    )


def encode_chat(model: Model, messages: list[Message]) -> Message:
    """The ids, and those of ways in which a template may differ. Empty if there is no template, or
    it refuses the messages."""
    tokenizer = media.tokenizer(model, needed=False)
    if tokenizer is None or not tokenizer.chat_template:
        return {}

    def render(turns: list[Message], opening: bool = True, **options: bool) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=opening, **options
                )
            )
        except Exception:
            return ""

    own = render(messages)
    texts = {
        "no_opening": render(messages, opening=False),
        "thinking": render(messages, enable_thinking=True),
        "no_thinking": render(messages, enable_thinking=False),
    }
    if messages[0]["role"] != "system":
        # The system turn is what a conversation with one has before its first user's turn.
        marked = render([{"role": "system", "content": "\0"}, *messages])
        alone = render([{"role": "system", "content": "\0"}], opening=False)
        if alone and marked.startswith(alone):
            start = tokenizer.bos_token or ""
            keeps = start and own.startswith(start) and not marked.startswith(start, len(alone))
            texts["no_system"] = (start if keeps else "") + marked[len(alone) :]
    texts = {name: text for name, text in texts.items() if text and text != own} | {"ids": own}
    ids = {n: tokenizer(text, add_special_tokens=False)["input_ids"] for n, text in texts.items()}
    return ids | _marks(model, tokenizer) if own else {}


def _marks(model: Model, tokenizer: Any) -> Message:
    marks = {}
    for name in ("bos", "eos"):
        token = getattr(tokenizer, f"{name}_token_id")
        token = model.setting(f"{name}_token_id") if token is None else token
        marks[name] = token if isinstance(token, int) and token < vocabulary_size(model) else -1
    return marks


def spellings(model: Model) -> dict[str, list[int]]:
    """The tokens that a server may mean by each text."""
    tokenizer = media.tokenizer(model, needed=False)
    if tokenizer is None:
        return {}
    ids = list(range(len(tokenizer)))
    found = defaultdict(set)
    decoded = tokenizer.batch_decode([[token] for token in ids])
    for token, piece, text in zip(ids, tokenizer.convert_ids_to_tokens(ids), decoded, strict=True):
        found[text].add(token)
        if piece and piece.startswith("▁"):  # decoded alone, it loses its space
            found[piece.replace("▁", " ")].add(token)
        if piece and "\ufffd" in text:  # SGLang writes a part of a character as Latin-1
            byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
            found[chr(int(byte[1], 16)) if byte else piece.translate(_HIDDEN_BYTES)].add(token)
    return {text: sorted(some) for text, some in found.items() if len(some) <= _MOST_NAMESAKES}
