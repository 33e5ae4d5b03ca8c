"""Ties the candidate's inputs to the reference's arguments, and fills in those not given."""

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from driftline.errors import Error
from driftline.reference import feeding, samples
from driftline.reference.exchange import DTYPES
from driftline.reference.feeding import Progress
from driftline.reference.loading import Model, parameters_of
from driftline.reference.samples import Slot

Signature = list[dict[str, Any]]
_READ_PAIRS = (
    "SequenceClassification",
    "QuestionAnswering",
    "MultipleChoice",
    "SentencePrediction",
)
_ENCODED = ("encoder_hidden_states", "encoder_outputs", "encoder_output", "encoder_hidden_state")
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
# What a decoder that was exported alone calls the arguments of the whole model.
_DECODER_NAMES = {
    "input_ids": "decoder_input_ids",
    "attention_mask": "decoder_attention_mask",
    "position_ids": "decoder_position_ids",
}


@dataclass
class Convention:
    """What the candidate's graph shows of how it generates."""

    linked: list[str] = field(default_factory=list)  # inputs that an output could be fed back to
    counts: bool = False  # it counts positions from the mask
    compacts: bool = False  # it takes only each row's length from the mask
    room: int = 0  # if it writes its cache in place: for this many tokens past the prompt
    steps: int = 0  # that will follow the prompt
    pads_left: bool = False  # it keeps a cache of its own, which new tokens must follow directly
    block: int = 0  # see Convention in src/reference/reference.h
    split_past: int = 0
    waits_past: int = 0


@dataclass
class Inputs:
    arguments: dict[str, torch.Tensor] = field(default_factory=dict)  # the reference's
    feeds: dict[str, torch.Tensor] = field(default_factory=dict)  # the candidate's, for prefill
    states: list[str] = field(default_factory=list)  # those of the feeds that are a cache
    state_arguments: dict[str, torch.Tensor] = field(default_factory=dict)  # see cache.Arguments
    sources: dict[str, str] = field(default_factory=dict)  # the argument that each feed copies
    progress: Progress | None = None  # if there are tokens
    prefix: str = ""  # of the arguments that describe the generated tokens
    compacts: bool = False
    waiting: list[torch.Tensor] = field(default_factory=list)  # columns of the prompt still to come
    split: int = 0  # if these are the start of a long prompt: its length
    notes: list[str] = field(default_factory=list)

    def masks(self) -> dict[str, torch.Tensor]:
        """Each marks real tokens with ones and padding with zeros."""
        given = self.arguments.items()
        return {n: t for n, t in given if n.endswith("attention_mask") and t.dim() == 2}

    def advance(self, model: Model, tokens: torch.Tensor, progress: Progress, whole: bool) -> None:
        """Moves on to a pass that adds `tokens`. With `whole`, the mask covers the past too."""
        self.progress = progress
        made = {
            "input_ids": tokens,
            "attention_mask": progress.mask if whole else progress.mask[:, progress.past :],
            "position_ids": progress.positions(),
            "token_type_ids": torch.zeros_like(progress.positions()),
        }
        if "inputs_embeds" in self.arguments:
            made["inputs_embeds"] = getattr(model.module, "get_input_embeddings")()(tokens)  # noqa: B009
        made = {self.prefix + name: tensor for name, tensor in made.items()}
        made["cache_position"] = torch.arange(progress.past, progress.mask.size(1))
        for name in made.keys() & self.arguments.keys():
            again = progress.past == 0 and name.endswith(("input_ids", "inputs_embeds"))
            before = [self.arguments[name]] if again else []
            self.arguments[name] = torch.cat([*before, made[name]], 1) if before else made[name]

    def step_feeds(self, signature: Signature | None) -> dict[str, torch.Tensor]:
        """The candidate's inputs for the present pass, but for its cache."""
        assert self.progress is not None
        if signature is None:
            return {name: self.arguments[source] for name, source in self.sources.items()}
        feeds = {}
        for slot in slots_of(signature):
            if slot.name in self.sources:
                tensor = self.arguments[self.sources[slot.name]]
                _check_fit(slot.name, tensor, slot)
                feeds[slot.name] = tensor.to(slot.dtype)
            elif slot.name not in self.states and not feeding.is_named_as_cache(slot):
                feeds[slot.name] = feeding.derive(slot, self.progress)
        return feeds


def slots_of(signature: Signature) -> list[Slot]:
    return [Slot(s["name"], DTYPES[s["dtype"]], s["shape"]) for s in signature]


def prepare(
    model: Model,
    given: dict[str, torch.Tensor],
    signature: Signature | None,
    convention: Convention,
    media: samples.Media,
) -> Inputs:
    """`signature` lists the candidate's inputs; with none, the reference gets its usual ones."""
    names = _argument_names(model)
    if not given and not media and not media.lengths and model.examples is not None:
        given = _examples(model.examples, names)
    if signature is None:
        slots = [Slot(name, t.dtype, list(t.shape)) for name, t in given.items()]
        slots = slots or samples.usual_slots(model, names)
    else:
        slots = slots_of(signature)
    caches = [slot for slot in slots if _is_cache(model, slot, slots, names, given, convention)]
    given = {name: t for name, t in given.items() if not _is_empty_cache(name, t, caches)}
    slots = [slot for slot in slots if slot not in caches]
    tokens = _token_slot(slots)
    derived = [slot for slot in slots if caches and feeding.is_derived(slot, tokens)]
    slots = [slot for slot in slots if slot not in derived]
    for slot in derived:
        if "mask" in slot.name and tokens and given.keys() >= {slot.name, tokens.name}:
            given[slot.name] = feeding.real_tokens(given[slot.name], given[tokens.name].size(1))
    inputs = Inputs(states=[slot.name for slot in caches], compacts=convention.compacts)
    taken = "token_type_ids" in (*names, *(slot.name for slot in slots))
    if not taken and given.pop("token_type_ids", None) is not None:  # tokenizers add them anyway
        inputs.notes.append("neither model takes token_type_ids, so they were left out")
    _reject_unknown(given, names, slots + derived)
    bound, encodes = _bind_decoder(model, slots, names, given)
    inputs.sources = {slot.name: argument for argument, slot in bound.items()}
    # Tokens that are given with no encoder output are the encoder's.
    by_slot = {} if encodes else inputs.sources
    made = {by_slot.get(name, name): t for name, t in given.items() if name in (*by_slot, *names)}
    for argument in bound.keys() & made.keys():
        _check_fit(argument, made[argument], bound[argument])
    inputs.prefix = "decoder_" if "decoder_input_ids" in bound else ""
    counts = convention.counts or any(map(feeding.has_rotary_axes, derived))
    counts &= "position_ids" in names
    unfed = _unfed(model, bound, derived, bool(encodes), counts)
    wanted = {argument: slot for argument, slot in (unfed | bound).items() if argument != encodes}
    if not media.lengths:  # generation pads on the left, where the graph allows it
        generates = bool(caches) or (convention.pads_left and model.is_causal())
        media.left = generates and not convention.compacts and not inputs.prefix
    media.longest = feeding.longest_prompt(model, derived, caches, convention.steps)
    keeps = bool(caches) or convention.pads_left
    inputs.waiting = _hold_back(model, media, tokens, made) if keeps else []
    inputs.notes += samples.complete(model, wanted, made, media)
    if _lacks_segments(model, names, bound):
        inputs.notes.append(
            "the candidate takes no token_type_ids, so it is right only on single texts, not pairs"
        )
    if encodes:
        _encode(model, made)
    if _can_split(model, made, bound, convention):
        inputs.split = made["input_ids"].size(1)
        if (caches or not convention.linked) and _can_wait(made, convention):
            inputs.waiting = list(made["input_ids"][:, convention.block :].long().split(1, dim=1))
        made = {name: tensor[:, : convention.block].clone() for name, tensor in made.items()}
    for argument, slot in bound.items():
        _check_fit(argument, made[argument], slot)
        inputs.feeds[slot.name] = made[argument].to(slot.dtype)
        if slot.dtype.is_floating_point:
            made[argument] = inputs.feeds[slot.name]  # both sides start from the rounded values
    order = sorted(made, key=lambda name: names.index(name) if name in names else len(names))
    inputs.arguments = {name: for_reference(model, made[name]) for name in order}
    room = convention.room and convention.room + (len(inputs.waiting) if inputs.split else 0)
    _start(model, inputs, tokens, derived, caches, room)
    inputs.state_arguments = {
        slot.name: for_reference(model, inputs.feeds[slot.name])
        for slot in caches
        if slot.name in names and model.config is None
    }
    return inputs


def _lacks_segments(model: Model, names: list[str], bound: dict[str, Slot]) -> bool:
    pairs = type(model.module).__name__.endswith(_READ_PAIRS)
    unfed = "token_type_ids" in names and "token_type_ids" not in bound
    return pairs and unfed and model.setting("type_vocab_size", 0) > 1


def _token_slot(slots: list[Slot]) -> Slot | None:
    by_name = {slot.name: slot for slot in slots}
    named = [by_name.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds")]
    whole = [s for s in slots if not s.dtype.is_floating_point and len(s.shape or []) == 2]
    return next(filter(None, named), None) or next((s for s in whole if "mask" not in s.name), None)


def _is_cache(
    model: Model,
    slot: Slot,
    slots: list[Slot],
    names: list[str],
    given: dict[str, torch.Tensor],
    convention: Convention,
) -> bool:
    if _token_slot(slots) is None or slot.name in _ENCODED:
        return False
    if slot.name not in names:
        return feeding.is_named_as_cache(slot) or slot.name in convention.linked
    unset = slot.name not in given or not given[slot.name].any()
    plain = model.config is None and slot.name in convention.linked
    return plain and unset and (feeding.is_named_as_cache(slot) or len(slot.shape or []) == 4)


def _bind_decoder(
    model: Model, slots: list[Slot], names: list[str], given: dict[str, torch.Tensor]
) -> tuple[dict[str, Slot], str]:
    """Binds the slots, and names the input of a decoder that needs the encoder run first."""
    encoded = next((slot for slot in slots if slot.name in _ENCODED), None)
    if encoded is None or not model.setting("is_encoder_decoder") or "encoder_outputs" not in names:
        return _bind(model, slots, names, given), ""
    aliases = {encoded.name: "encoder_outputs", "encoder_attention_mask": "attention_mask"}
    if all(slot.name != "decoder_input_ids" for slot in slots):
        aliases |= _DECODER_NAMES
    renamed = {aliases.get(slot.name, slot.name): slot for slot in slots}
    bound = _bind(model, [replace(slot, name=name) for name, slot in renamed.items()], names, given)
    bound = {argument: renamed[slot.name] for argument, slot in bound.items()}
    return bound, "" if encoded.name in given else "encoder_outputs"


def _unfed(
    model: Model, bound: dict[str, Slot], derived: list[Slot], encodes: bool, counts: bool
) -> dict[str, Slot]:
    """The arguments that the reference needs, and that the candidate has no copy of."""
    prefix = "decoder_" if "decoder_input_ids" in bound else ""
    wanted = [prefix + "attention_mask"] if any("mask" in slot.name for slot in derived) else []
    wanted += ["position_ids"] if counts and not prefix else []
    slots = [Slot(name, torch.long, None) for name in wanted]
    if encodes:
        main = samples.usual_slots(model, [getattr(model.module, "main_input_name", "input_ids")])[
            0
        ]
        encoded = bound["encoder_outputs"]
        length = [encoded.size(1) or ""] if main.name == "input_ids" else None
        slots.append(replace(main, shape=length and [encoded.size(0) or "", *length]))
    return {slot.name: slot for slot in slots}


@torch.inference_mode()
def _encode(model: Model, made: dict[str, torch.Tensor]) -> None:
    main = getattr(model.module, "main_input_name", "input_ids")
    mask = {"attention_mask": made["attention_mask"]} if "attention_mask" in made else {}
    encoder = getattr(model.module, "get_encoder")()  # noqa: B009 (an untyped attribute)
    made["encoder_outputs"] = encoder(for_reference(model, made.pop(main)), **mask)[0]


def _hold_back(
    model: Model, media: samples.Media, tokens: Slot | None, made: dict[str, torch.Tensor]
) -> list[torch.Tensor]:
    """A graph of one token a pass gets a longer prompt over several."""
    if tokens is None or tokens.size(1) != 1 or len(media.prompts) != 1 or made:
        return []
    if model.setting("is_encoder_decoder"):
        return []
    made["input_ids"], *rest = samples.tokenize(model, media.prompts.pop()).split(1, dim=1)
    return list(rest)


def _can_split(
    model: Model, made: dict[str, torch.Tensor], bound: dict[str, Slot], convention: Convention
) -> bool:
    """Whether the prompt is long, and its first block is a prompt too, for both sides."""
    ids = made.get("input_ids")
    if ids is None or ids.dim() != 2 or not 0 < convention.split_past < ids.size(1):
        return False
    by_token = all(name in _BY_TOKEN and t.shape == ids.shape for name, t in made.items())
    return (
        by_token
        and model.is_causal()
        and all(slot.size(1) is None for slot in bound.values())
        and bool(made.get("attention_mask", torch.ones_like(ids))[:, :2].all())
    )


def _can_wait(made: dict[str, torch.Tensor], convention: Convention) -> bool:
    """Whether later passes would give the rest of the prompt just as it is."""
    ids = made["input_ids"]
    usual = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    usual["position_ids"] = torch.arange(ids.size(1))
    return (
        0 < convention.waits_past < ids.size(1)
        and (len(ids) == 1 or not convention.compacts)
        and all(made[name].long().eq(usual[name]).all() for name in usual.keys() & made.keys())
    )


def _start(
    model: Model,
    inputs: Inputs,
    tokens: Slot | None,
    derived: list[Slot],
    caches: list[Slot],
    room: int,
) -> None:
    """Adds the feeds that describe a generation with nothing behind it."""
    ids = inputs.feeds.get(tokens.name) if tokens else None
    if tokens is None or ids is None or ids.dim() < 2:
        return
    mask = inputs.arguments.get(inputs.prefix + "attention_mask")
    if mask is None or mask.shape != ids.shape[:2]:
        mask = torch.ones(ids.shape[:2], dtype=torch.long)
    inputs.progress = Progress(mask.long(), ids.size(1))
    inputs.feeds |= {slot.name: feeding.derive(slot, inputs.progress) for slot in derived}
    batch = (tokens.shape or [""])[0]
    for slot in caches:
        length = ids.size(1) + room if room else 0
        inputs.feeds[slot.name] = feeding.empty_cache(model, slot, len(ids), batch, length)


def _argument_names(model: Model) -> list[str]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = [p for _, part in model.entry_points() for p in parameters_of(part).values()]
    return list(dict.fromkeys(p.name for p in parameters if p.kind not in variadic))


def _examples(examples: Any, names: list[str]) -> dict[str, torch.Tensor]:
    if isinstance(examples, Mapping):
        return dict(examples)
    tensors = [examples] if isinstance(examples, torch.Tensor) else examples
    return dict(zip(names, tensors, strict=False))


def _is_empty_cache(name: str, tensor: torch.Tensor, caches: list[Slot]) -> bool:
    if name != "use_cache_branch" and all(slot.name != name for slot in caches):
        return False
    if tensor.any():
        raise Error(
            f"input `{name}` starts in the middle of a generation",
            help="give the whole prompt and no cache; --decode N then checks N steps",
        )
    return True


def _reject_unknown(given: dict[str, torch.Tensor], names: list[str], slots: list[Slot]) -> None:
    wanted = [slot.name for slot in slots]
    for name in given:
        if name not in names and name not in wanted:
            near = difflib.get_close_matches(name.lower(), [*wanted, *names], 1)
            raise Error(
                f"neither model has an input named `{name}`",
                note=f"the candidate takes {', '.join(wanted)}",
                help=f"did you mean `{near[0]}`?" if near else "key the inputs by argument name",
            )


def _bind(
    model: Model, slots: list[Slot], names: list[str], given: dict[str, torch.Tensor]
) -> dict[str, Slot]:
    """Pairs by name. Exporters often invent names, so the rest pair by kind and order."""
    bound = {slot.name: slot for slot in slots if slot.name in names or not names}
    usual = samples.usual_slots(model, names, optional=True) if model.config is not None else []
    kinds = {s.name: s.dtype.is_floating_point for s in usual if s.name != "timestep"}
    kinds |= {name: tensor.is_floating_point() for name, tensor in given.items()}
    order = [name for name in names if name in given]
    order += [slot.name for slot in usual] or names
    for slot in slots:
        if bound.get(slot.name) is slot:
            continue
        floating = slot.dtype.is_floating_point
        free = [name for name in order if name not in bound]
        fitting = [name for name in free if kinds.get(name, floating) == floating]
        hinted = [
            n for n in free for word in ("mask", "type", "pos") if word in n and word in slot.name
        ]
        choices = hinted or fitting or [name for name in free if name in given]
        if not choices:
            raise Error(
                f"the candidate's input `{slot.name}` matches no argument of the reference",
                note=f"the reference takes {', '.join(names)}",
                help="export with input_names that are the reference's argument names",
            )
        bound[choices[0]] = slot
    return bound


def _check_fit(argument: str, tensor: torch.Tensor, slot: Slot) -> None:
    if tensor.is_floating_point() != slot.dtype.is_floating_point and "mask" not in argument:
        raise Error(
            f"input `{argument}` has the wrong dtype",
            note=f"the candidate takes {slot.dtype}; found {tensor.dtype}".replace("torch.", ""),
            help="save it with the dtype that the model takes",
        )
    if slot.shape is None:
        return
    sizes = zip(slot.shape, tensor.shape, strict=False)
    if len(slot.shape) != tensor.dim() or any(a != b for a, b in sizes if isinstance(a, int)):
        raise Error(
            f"input `{argument}` has the wrong shape",
            note=f"the candidate takes {slot.describe_shape()}; found {list(tensor.shape)}",
            help="give it that shape, or export the model with dynamic axes",
        )


def for_reference(model: Model, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        weights = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        return tensor.to(next(weights, torch.float32))
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()
