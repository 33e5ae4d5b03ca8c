"""Loads a Hugging Face model with its matrices left on disk. Each is mapped while it is in use."""

import contextlib
import functools
import json
import math
import mmap
import os
from collections.abc import Iterator
from typing import IO, Any

import torch

from driftline.errors import Error
from driftline.reference.deferred import Deferred

LARGE = 200_000_000  # bytes
_FILES = ("model.safetensors", "pytorch_model.bin")
_LONGEST_HEADER = 100_000_000  # as safetensors itself has it
_CHUNK = 1 << 21  # elements that are widened at a time
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def load(
    transformers: Any,
    kind: Any,
    reference: str,
    config: Any,
    options: dict[str, Any],
    settings: dict[str, Any],
) -> Any:
    """As `kind.from_pretrained(reference, config=config, **options, **settings)`."""
    if getattr(config, "quantization_config", None):
        raise Error("--memory cannot read a quantized checkpoint piece by piece")
    tensors: dict[str, torch.Tensor] = {}
    for path in _files(transformers, reference, options["revision"]):
        tensors.update(_safetensors(path) if path.endswith(".safetensors") else _pickled(path))
    if not issubclass(kind, transformers.PreTrainedModel):
        with torch.device("meta"):
            kind = type(kind.from_config(config, trust_remote_code=options["trust_remote_code"]))
    module, report = kind.from_pretrained(None, config=config, state_dict=tensors, **settings)
    if module.can_generate():
        with contextlib.suppress(OSError):
            module.generation_config = transformers.GenerationConfig.from_pretrained(
                reference, revision=options["revision"]
            )
    for part in module.modules():  # a model may write to its buffers
        for name, buffer in part._buffers.items():
            if isinstance(buffer, Deferred):
                part._buffers[name] = buffer.fetch().clone()
    return module, report


def load_if_large(
    transformers: Any, kind: Any, reference: str, config: Any, options: dict[str, Any], *rest: Any
) -> Any:
    """As `load`; None where that would gain little, or cannot be done."""
    with contextlib.suppress(Exception):  # the usual loader then says what is wrong, if anything
        files = _files(transformers, reference, options["revision"])
        if files[0].endswith(".safetensors") and sum(map(os.path.getsize, files)) > LARGE:
            return load(transformers, kind, reference, config, options, *rest)
    return None


def _files(transformers: Any, reference: str, revision: str | None) -> list[str]:
    def find(name: str) -> str | None:
        try:
            found: str | None = transformers.utils.cached_file(reference, name, revision=revision)
        except OSError:
            return None
        return found

    for name in _FILES:
        if whole := find(name):
            return [whole]
        if index := find(name + ".index.json"):
            with open(index, "rb") as file:
                shards = sorted(set(json.load(file)["weight_map"].values()))
            found = [path for path in map(find, shards) if path]
            if len(found) < len(shards):
                raise Error(f"the checkpoint lacks some of its {len(shards)} shards")
            return found
    raise Error(f"there is no {' or '.join(_FILES)}, whole or in shards")


def _mapped(file: IO[bytes], start: int, like: torch.Tensor) -> torch.Tensor:
    """Only this tensor's part of the file, since a mapping of it all may be refused."""
    skip = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(
        file.fileno(), skip + like.nbytes, access=mmap.ACCESS_COPY, offset=start - skip
    )
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=skip)
    aligned = data if skip % like.element_size() == 0 else data.clone()
    return aligned.view(like.dtype).view(like.shape)


def _stored(file: IO[bytes], start: int, like: torch.Tensor) -> torch.Tensor:
    """Floats come as fp32. Only a matrix is worth leaving on disk."""
    dtype = torch.float32 if like.is_floating_point() else like.dtype

    def fill(target: torch.Tensor) -> torch.Tensor:
        for at in range(0, like.numel(), _CHUNK):
            part = like.view(-1)[at : at + _CHUNK]
            target.view(-1)[at : at + _CHUNK] = _mapped(file, start + at * like.itemsize, part)
        return target

    def copy() -> torch.Tensor:
        return fill(torch.empty(like.shape, dtype=dtype))

    if like.dim() < 2 or like.numel() == 0:
        return copy()
    weight = Deferred(
        like.to(dtype), copy if dtype != like.dtype else lambda: _mapped(file, start, like)
    )
    weight.fill = fill
    return weight


def _safetensors(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    file = open(path, "rb")  # noqa: SIM115 (the weights keep it open)
    size, length = os.path.getsize(path), int.from_bytes(file.read(8), "little")
    if length > min(size, _LONGEST_HEADER):
        raise Error(f"{os.path.basename(path)} is not a safetensors file")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise Error(f"--memory cannot read {name}, whose type is {entry['dtype']}")
        dtype, shape = _TYPES[entry["dtype"]], entry["shape"]
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if end > size or end - start != math.prod(shape) * dtype.itemsize:
            raise Error(f"{os.path.basename(path)} is cut short or damaged, at {name}")
        like = torch.empty(shape, dtype=dtype, device="meta")
        yield name, _stored(file, start, like)


def _pickled(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    def read() -> Any:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)

    for name, tensor in read().items():
        fetch = functools.partial(lambda name: read()[name], name)
        yield name, Deferred(tensor, fetch) if tensor.dim() > 1 else tensor.clone()
