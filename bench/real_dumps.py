"""Checks dumps of a pretrained Llama, healthy and with planted faults, and says what was found.

    python -m bench.real_dumps [--model ID] [GROUP...]

The engine is the one in testkit/engines.py. Its SGLang dumps are written by SGLang's own hook and
dumper: see sglang_tools.py. Exits with 1 if a verdict or a place is wrong.
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import driftline
from bench import sglang_tools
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

    def expect(self, label, dump, module=None, stream=None, inputs=None, model=None, **options):
        start = time.perf_counter()
        result = driftline.check(model or self.model, dump, inputs, threads=1, **options)
        faults = result.data["faults"]
        found = [(fault["modules"], fault["stream"]) for fault in faults]
        right = result.exit_code == 0 if module is None else found == [([module], stream)]
        self.wrong += not right
        said = [
            f"{f['cause']}{'' if f['proven'] else ' (unproven)'}: {f['summary']}" for f in faults
        ]
        said = said or [note for note in result.data["notes"] if "judged as" in note]
        print(
            f"{'ok' if right else 'WRONG':5} {time.perf_counter() - start:5.1f} s  {label}: {said}"
        )
        print("" if right else result.text, end="", flush=True)

    def hooked(self, engine, folder, rank=0, ranks=1):
        from sglang.srt.debug_utils.tensor_dump_forward_hook import register_forward_hook_for_model

        register_forward_hook_for_model(engine, str(folder), None, ranks, rank, 0)
        return engine

    def served(self, rows=1, **settings):
        folder = self.new_path()
        self.hooked(engines.Engine(self.model, **settings), folder).generate(self.prompts[:rows], 3)
        return folder

    def hook(self):
        self.expect("hook, bf16", self.served(2))
        for dtype in (torch.float16, torch.float32):
            self.expect(f"hook, {dtype}", self.served(dtype=dtype))
        places = dict.fromkeys(["scale", "rope", "position"], "self_attn")
        for fault, module in (
            places | {"activation": "mlp.act_fn", "weights": "mlp.down_proj"}
        ).items():
            self.expect(f"hook, {fault}", self.served(faults={fault: 11}), f"{LAYER}.{module}")

    def dumper(self):
        from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper

        for faults in ({}, {"scale": 11}):
            folder, engine = self.new_path(), engines.Engine(self.model, faults=faults)
            settings = {
                "exp_name": "run",
                "non_intrusive_mode": "all",
                "enable_output_console": False,
            }
            dumper = _Dumper(config=DumperConfig(enable=True, dir=str(folder), **settings))
            dumper.register_non_intrusive_dumper(engine)
            for request in ((0, 0, self.prompts[0]), (0, len(self.prompts[0]), [198])):
                ids = torch.tensor(request[2])
                dumper.dump("input_ids", ids)
                dumper.dump("positions", request[1] + torch.arange(len(ids)))
                engine.step(request)
                with contextlib.redirect_stdout(None):
                    dumper.step()
            self.expect(f"dumper, {faults}", folder, f"{LAYER}.self_attn" if faults else None)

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
                    f"keys and values, {dtype}, {fault}",
                    dump,
                    fault and LAYER + module,
                    None,
                    golden,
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

    def with_even_heads(self):
        """The same function. An odd count of key heads gets one more, which nothing reads."""
        config = copy.deepcopy(self.model.config)
        extra = config.num_key_value_heads % 2
        config.num_attention_heads += (
            extra * config.num_attention_heads // config.num_key_value_heads
        )
        config.num_key_value_heads += extra
        model = type(self.model)(config).eval()
        for name, weight in model.named_parameters():
            own = self.model.get_parameter(name).data
            weight.data *= "o_proj" not in name
            weight.data[tuple(map(slice, own.shape))] = own
        return model

    def serve_rank(self, model, rank, faults):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{self.folder}/store", rank=rank, world_size=2)
        for fault in faults:
            engine = engines.Engine(model, faults={fault: 11}, rank=rank, ranks=2)
            with driftline.record(engine, self.folder / f"ranks {fault}"):
                engine.generate(self.prompts[:1], 1)

    def ranks(self):
        places = {None: None, "no reduce": "self_attn.o_proj", "two reduces": "mlp.down_proj"}
        places["sharded norm"] = "post_attention_layernorm"
        fork, model = multiprocessing.get_context("fork"), self.with_even_heads()
        processes = [
            fork.Process(target=self.serve_rank, args=(model, rank, places)) for rank in (0, 1)
        ]
        for act in ("start", "join"):
            for process in processes:
                getattr(process, act)()
        for fault, module in places.items():
            dump = self.folder / f"ranks {fault}"
            self.expect(f"two ranks, {fault}", dump, module and f"{LAYER}.{module}", model=model)

    def eagle(self):
        reference = engines.eagle3(self.model, draft := self.new_path())
        [truth] = engines.Engine(self.model).generate(self.prompts[1:], 10)
        count = self.model.config.num_hidden_layers
        for label, shift, module in (
            ("healthy", 0, None),
            ("activation", 0, "model.midlayer.mlp.act_fn"),
            ("wrong layer", 1, "model.fc"),
        ):
            folder = self.new_path()
            target = self.hooked(engines.Engine(self.model), folder / "target")
            drafter = self.hooked(
                engines.DraftEngine(reference, faults={label: 0}), folder / "draft"
            )
            layers = (2, count // 2 - shift, count - 3)
            engines.speculate(target, drafter, self.prompts[1], [3, 0, 1], layers, truth)
            self.expect(f"Eagle, {label}", folder, module, "draft", draft=draft)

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
    groups = ["hook", "dumper", "caches", "quantized", "ranks", "eagle", "recorded"]
    parser = argparse.ArgumentParser(description="Check dumps of a pretrained Llama.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("groups", nargs="*", default=groups, help=", ".join(groups))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sglang_tools.load(engines.Batch)
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases(arguments.model, Path(folder))
        for group in arguments.groups:
            getattr(cases, group)()
    return int(cases.wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
