"""Records a TensorRT engine's debug tensors as a trace. Needs TensorRT 10 or newer."""

import ctypes
import functools
import math
import os
import struct
from collections.abc import Sequence
from typing import Any

from driftline.errors import Error, require
from driftline.trace_writer import TraceWriter

trt: Any = require("tensorrt", "to listen to an engine")

# By the number of trt.DataType: the trace's type, and the bits of an element in the engine.
_TYPES = [
    *[("F32", 32), ("F16", 16), ("I8", 8), ("I32", 32), ("BOOL", 8), ("U8", 8), ("F8_E4M3", 8)],
    *[("BF16", 16), ("I64", 64), ("I8", 4), ("F32", 4), ("U8", 8)],
]
_FP4 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_DEVICE_TO_HOST = 2


class Listener(trt.IDebugListener):  # type: ignore[misc]
    """Keep a reference to it for as long as the context lives."""

    def __init__(
        self, path: str | os.PathLike[str], stream: str = "", rank: int = 0, ranks: int = 1
    ) -> None:
        trt.IDebugListener.__init__(self)
        self._writer = TraceWriter(path, stream, rank, ranks)

    def attach(self, context: Any) -> None:
        """Turns on every tensor that was marked when the engine was built."""
        context.set_debug_listener(self)
        context.set_all_tensors_debug_state(True)
        if hasattr(context, "unfused_tensors_debug_state"):
            context.unfused_tensors_debug_state = True

    def add_bindings(self, context: Any, mode: Any, stream: int) -> None:
        """Records the engine's inputs or outputs, as `mode` (a trt.TensorIOMode) says."""
        engine = context.engine
        for name in engine:
            if engine.get_tensor_mode(name) == mode:
                place = context.get_tensor_address(name), engine.get_tensor_location(name)
                kind = engine.get_tensor_dtype(name), context.get_tensor_shape(name)
                self.process_debug_tensor(*place, *kind, name, stream, mode.name.lower())

    def next_step(self) -> None:
        self._writer.step += 1

    def process_debug_tensor(
        self,
        addr: int,
        location: Any,
        type: Any,
        shape: Sequence[int],
        name: str,
        stream: int,
        role: str = "intermediate",
    ) -> bool:
        (dtype, bits), sizes = _TYPES[int(type)], list(shape)
        count = math.prod(sizes)
        size = (count * bits + 7) // 8
        on_host = location == trt.TensorLocation.HOST
        data = ctypes.string_at(addr, size) if on_host else _from_device(addr, size, stream)
        if bits == 4:
            form, values = ("f", _FP4) if dtype == "F32" else ("b", [*range(8), *range(-8, 0)])
            pairs = [struct.pack(f"<2{form}", values[n % 16], values[n // 16]) for n in range(256)]
            data = b"".join(pairs[byte] for byte in data)[: count * struct.calcsize(form)]
        self._writer.add(name, dtype, sizes, data, role=role)
        return True


@functools.cache
def _cuda() -> ctypes.CDLL:
    for name in ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0", "libcudart.so"):
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise Error("the CUDA runtime cannot be loaded", help="put libcudart on LD_LIBRARY_PATH")


def _from_device(address: int, size: int, stream: int) -> bytes:
    host = ctypes.create_string_buffer(size)
    status = _cuda().cudaStreamSynchronize(ctypes.c_void_p(stream)) or _cuda().cudaMemcpy(
        host, ctypes.c_void_p(address), ctypes.c_size_t(size), _DEVICE_TO_HOST
    )
    if status != 0:
        raise Error("cannot copy a tensor from the GPU", note=f"CUDA error {status}")
    return host.raw
