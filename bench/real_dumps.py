"""Checks dumps of a pretrained Llama, healthy and with planted faults, and says what was found.

    python -m bench.real_dumps [--model ID] [GROUP...]

Caches and quantized products come from the engine in testkit/engines.py, since none that has them
runs on a CPU. Exits with 1 if a verdict or a place is wrong.
"""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import driftline
from testkit import engines
from testkit.quantized import quantize

TEXTS = [
    "The history of the printing press begins in Mainz, where Johannes Gutenberg, a goldsmith by "
    "trade, combined movable metal type with an oil-based ink and a screw press around 1440.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))",
]
CALIBRATION = (
    "Rivers carry sediment to the sea, where it settles in layers. In 1815, William Smith drew the "
    "first geological map of England; for x in range(10): print(x * x). Who paid for it? Nobody."
)
LAYER = "model.layers.11"


class Cases:
    def __init__(self, name: str, folder: Path) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenize = transformers.AutoTokenizer.from_pretrained(name).encode
        self.prompts = [self.tokenize(text) for text in TEXTS]
        self.folder, self.count, self.wrong = folder, 0, 0

    def new_path(self) -> Path:
        self.count += 1
        return self.folder / str(self.count)

    def expect(self, label, dump, module=None, inputs=None, **options):
        start = time.perf_counter()
        result = driftline.check(self.model, dump, inputs, threads=1, **options)
        faults = result.data["faults"]
        found = [fault["modules"] for fault in faults]
        right = result.exit_code == 0 if module is None else found == [[module]]
        self.wrong += not right
        said = [
            f"{f['cause']}{'' if f['proven'] else ' (unproven)'}: {f['summary']}" for f in faults
        ]
        said = said or [note for note in result.data["notes"] if "judged as" in note]
        print(
            f"{'ok' if right else 'WRONG':5} {time.perf_counter() - start:5.1f} s  {label}: {said}"
        )
        print("" if right else result.text, end="", flush=True)

    def served(self, **settings):
        folder, engine = self.new_path(), engines.Engine(self.model, **settings)
        with engines.sglang_dump(engine, folder):
            engine.generate(self.prompts[:1], 3)
        return folder

    def caches(self):
        forced = engines.edge_llm_golden(self.model, self.prompts, golden := self.new_path(), 4)
        places = {None: None, "scale": ".self_attn", "rope": ".self_attn", "weights": ""}
        for dtype in (torch.float16, torch.bfloat16):
            for fault, module in places.items():
                engine = engines.Engine(self.model, dtype=dtype, faults={fault: 11})
                rounds = [[1], [2], [1]]
                dump = engines.edge_llm_dump(
                    engine, self.prompts[:1], self.new_path(), rounds, forced
                )
                self.expect(
                    f"keys and values, {dtype}, {fault}", dump, fault and LAYER + module, golden
                )

    def quantized(self):
        for name in ("fp8", "nvfp4"):
            for lost in (None, f"{LAYER}.mlp.down_proj"):
                weights = self.new_path()
                linear = quantize(
                    self.model, name, weights, self.tokenize(CALIBRATION), {lost: True}
                )
                self.expect(
                    f"{name}, lost: {lost}",
                    self.served(linear=linear),
                    lost,
                    weights=weights,
                    max_kl=10,
                )

    def recorded(self):
        from transformers.model_debugging_utils import model_addition_debugger_context

        ids = torch.tensor(self.prompts[:1])
        for faulty in (False, True):
            port = copy.deepcopy(self.model).bfloat16()
            port.get_submodule(LAYER).self_attn.scaling *= 1.25 if faulty else 1
            module = f"{LAYER}.self_attn" if faulty else None
            with driftline.record(port, path := self.new_path()):
                port.generate(ids, max_new_tokens=3, do_sample=False)
            self.expect(f"record, faulty: {faulty}", path, module)
            with model_addition_debugger_context(port, path := self.new_path(), False, False):
                port(input_ids=ids, use_cache=False)
            self.expect(f"transformers' debugger, faulty: {faulty}", path, module)


def main() -> int:
    groups = ["caches", "quantized", "recorded"]
    parser = argparse.ArgumentParser(description="Check dumps of a pretrained Llama.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("groups", nargs="*", default=groups, help=", ".join(groups))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases(arguments.model, Path(folder))
        for group in arguments.groups:
            getattr(cases, group)()
    return int(cases.wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
