"""Small vocabularies for the real tokenizer classes, and chat templates in their style."""

from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

_WORDS = "the this is in of and what describe picture image sound hear you do user model"


def _with_words(tokens: list[str], space: str) -> dict[str, Any]:
    merges = []
    for word in (lead + word for word in _WORDS.split() for lead in (space, "")):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def byte_level() -> dict[str, Any]:
    """`vocab` and `merges` in GPT-2's manner."""
    return _with_words(sorted(ByteLevel.alphabet()), "Ġ")


def gemma_tokenizer(turns: tuple[str, str], marks: dict[str, str], **named: str) -> Any:
    """`marks` has what the chat template writes for each medium, and `named` the special tokens
    that the processor asks for by name."""
    from transformers import GemmaTokenizer

    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\n", "▁"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)] + [chr(code) for code in range(33, 127)]
    tokenizer = GemmaTokenizer(
        **_with_words(tokens, "▁"), add_bos_token=True, extra_special_tokens=named
    )
    tokenizer.add_tokens(list(turns), special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}" + chat_template(*turns, "model", marks)
    return tokenizer


def chat_template(opening: str, closing: str, answerer: str, marks: dict[str, str]) -> str:
    media = "".join(f"{{% elif item['type'] == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        "{% for message in messages %}"
        f"{{{{ '{opening}' + message['role'] + '\\n' }}}}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for item in message['content'] %}"
        f"{{% if item['type'] == 'text' %}}{{{{ item['text'] }}}}{media}{{% endif %}}"
        "{% endfor %}{% endif %}"
        f"{{{{ '{closing}\\n' }}}}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ '{opening}{answerer}\\n' }}}}{{% endif %}}"
    )


def token_settings(tokenizer: Any) -> dict[str, int]:
    """The part of a text model's configuration that its tokenizer decides."""
    first = tokenizer.pad_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return {
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "bos_token_id": first,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
