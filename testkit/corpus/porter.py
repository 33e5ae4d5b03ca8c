"""Makes the port that a recipe describes, reusing exports between recipes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import onnx
import torch

from testkit.corpus import calibrated, contrib, outputs, precision
from testkit.corpus.architecture import Architecture, Arrays, load, seeded
from testkit.corpus.export import Form, Port, export
from testkit.corpus.fault import Fault
from testkit.corpus.graph import Graph, NotApplicableError
from testkit.corpus.graph_rewrites import GRAPH_REWRITES
from testkit.corpus.rewrites import REWRITES
from testkit.corpus.strip import strip
from testkit.corpus.survey import Survey
from testkit.corpus.workbench import workbench

# Precisions reached by casting the PyTorch model before export.
_CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Recipe:
    form: Form
    # One of fp32, fp16, bf16, fp16-converted, int8, int8-static and block4.
    precision: str = "fp32"
    rewrite: str | None = None
    stripped: bool = False
    faults: tuple[Fault, ...] = ()


class Porter:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.inputs = architecture.inputs(seeded(architecture.name, "inputs"))
        self.reference = Port(load(architecture), self.inputs, architecture.outputs)
        self.survey = Survey(self.reference, self.inputs, architecture.part)
        self.expected = outputs.unpadded(self.reference.run(self.inputs), self.inputs)
        self._exports: dict[tuple[object, ...], onnx.ModelProto] = {}

    def make(self, recipe: Recipe) -> onnx.ModelProto:
        scopes = self.survey.scopes | {f"/{path}": path for path in self.survey.modules}
        graph = Graph(self._export(recipe), scopes)
        self._plant(graph, recipe, "graph", "contrib")
        if recipe.rewrite in GRAPH_REWRITES:
            GRAPH_REWRITES[recipe.rewrite](graph, self.survey)
        graph.drop_unused_initializers()
        self._convert(graph, recipe)
        self._plant(graph, recipe, recipe.precision)
        if recipe.stripped:
            strip(graph.model)
        return graph.model

    def run(self, recipe: Recipe, model: onnx.ModelProto | None = None) -> Arrays:
        """The unpadded outputs. For bf16, which ONNX Runtime's CPU lacks, they are PyTorch's."""
        if recipe.precision == "bf16":
            with self._edited(recipe) as port:
                result = port.run(self.inputs)
        else:
            result = outputs.run(model or self.make(recipe), self.inputs)
        return outputs.unpadded(result, self.inputs)

    def change(self, recipe: Recipe, fault: Fault) -> float:
        """How far one fault alone moves the outputs, in fp32 unless it is one of precision."""
        if fault.kind.cause == "overflow":
            return outputs.relative_error(self.expected, self.run(recipe))
        alone = replace(recipe, faults=(fault,), stripped=False)
        if fault.kind.stage == recipe.precision:
            return outputs.relative_error(self.run(replace(alone, faults=())), self.run(alone))
        alone = replace(alone, precision="fp32")
        if fault.kind.stage != "code":
            return outputs.relative_error(self.expected, self.run(alone))
        with self._edited(alone) as port:
            result = outputs.unpadded(port.run(self.inputs), self.inputs)
        return outputs.relative_error(self.expected, result)

    @cached_property
    def _calibration(self) -> list[Arrays]:
        """Includes the corpus's own inputs, so that a healthy port never clips them."""
        rng = seeded(self.architecture.name, "calibration")
        return [self.inputs, *(self.architecture.inputs(rng) for _ in range(7))]

    @contextmanager
    def _edited(self, recipe: Recipe) -> Iterator[Port]:
        with workbench(self.survey) as bench:
            if recipe.form.attention == "sdpa":
                for module in bench.model.modules():
                    if hasattr(module, "config"):
                        module.config._attn_implementation = "sdpa"
            if recipe.rewrite in REWRITES:
                REWRITES[recipe.rewrite].apply(bench, seeded(self.architecture.name, "rewrite"))
            self._plant(bench, recipe, "code")
            if recipe.precision in _CASTS:
                _cast(bench.model, _CASTS[recipe.precision])
            yield Port(bench.model, self.inputs, self.architecture.outputs)

    def _export(self, recipe: Recipe) -> onnx.ModelProto:
        plain = recipe.rewrite not in REWRITES
        plain &= all(fault.kind.stage != "code" for fault in recipe.faults)
        key = (recipe.form, _CASTS.get(recipe.precision))
        if plain and key in self._exports:
            return copy.deepcopy(self._exports[key])
        with self._edited(recipe) as port:
            if recipe.form.exporter == "contrib":
                model = contrib.write(port.model, recipe.form.attention)
            else:
                model = export(port, self.inputs, recipe.form)
        if plain:
            self._exports[key] = copy.deepcopy(model)
        return model

    def _plant(self, subject: object, recipe: Recipe, *stages: str) -> None:
        for fault in recipe.faults:
            if fault.kind.stage in stages:
                for path in fault.paths:
                    fault.kind.plant(subject, path, seeded(fault.kind.name, path))

    def _convert(self, graph: Graph, recipe: Recipe) -> None:
        if recipe.precision in ("fp32", *_CASTS):
            return
        for path in self.survey.linears():
            with suppress(NotApplicableError):
                node = graph.product(path)
                graph.products[path] = (node.input[1], node.output[0])
        if recipe.precision == "fp16-converted":
            graph.model = precision.to_fp16(graph.model)
        elif recipe.precision == "int8":
            graph.model = precision.to_dynamic_int8(graph.model)
        elif recipe.precision == "int8-static":
            graph.model = precision.to_static_int8(graph.model, self._calibration)
        else:
            graph.model = precision.to_block4(graph.model)
        if recipe.rewrite == "gptq":
            inputs = calibrated.linear_inputs(self.reference, self.survey, self._calibration)
            calibrated.feed_errors_forward(graph, self.survey, inputs)


def _cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """`model.half()`, but keeping the rotary frequencies in fp32 as the model's loader does."""
    frequencies = {name: b for name, b in model.named_buffers() if name.endswith("inv_freq")}
    model.to(dtype)
    for name, buffer in frequencies.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer)
