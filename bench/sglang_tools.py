"""Loads SGLang's own debugging tools from its package, without the server that they import.

`pip install --no-deps sglang polars einops pyzmq` is enough, and needs no GPU.
"""

import importlib.util
import sys
import types
from pathlib import Path


def load() -> None:
    """After this, `sglang.srt.debug_utils` can be imported."""
    home = Path(importlib.util.find_spec("sglang").submodule_search_locations[0])
    absent = type("Absent", (), {})
    names = {
        "": {"__path__": [str(home)]},
        ".srt": {"__path__": [str(home / "srt")]},
        ".srt.layers": {},
        ".srt.layers.logits_processor": {"LogitsProcessorOutput": absent},
        ".srt.model_executor.forward_batch_info": {
            "ForwardBatch": absent,
            "PPProxyTensors": absent,
        },
        ".srt.distributed": {},
        ".srt.managers.io_struct": dict.fromkeys(["sock_recv", "sock_send", "wrap_as_pickle"]),
        ".srt.runtime_context": dict.fromkeys(["get_parallel", "get_server_args", "get_serving"]),
        ".srt.utils": {"get_device": lambda: "cpu"},
        ".srt.utils.hf_transformers_patches": {"apply_all_hf_patches": lambda: None},
    }
    for name, members in names.items():
        module = sys.modules["sglang" + name] = types.ModuleType("sglang" + name)
        vars(module).update(members)


if __name__ == "__main__":
    load()
    from sglang.srt.debug_utils.comparator.entrypoint import main

    main()
