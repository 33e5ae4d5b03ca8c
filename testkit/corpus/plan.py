"""Decides which ports each architecture gets. The plan depends on names and seeds alone."""

from collections.abc import Iterator
from dataclasses import replace

# These modules register the kinds of fault.
from testkit.corpus import (  # noqa: F401
    attention_faults,
    contrib_faults,
    graph_faults,
    module_faults,
    position_faults,
    quantization_faults,
)
from testkit.corpus.architecture import Architecture, seeded
from testkit.corpus.contrib import STYLES
from testkit.corpus.export import Form
from testkit.corpus.fault import KINDS, OVERFLOW, Fault, choose
from testkit.corpus.graph_rewrites import last_mlp
from testkit.corpus.porter import Recipe
from testkit.corpus.rewrites import REWRITES
from testkit.corpus.survey import Survey, parent

Cases = Iterator[tuple[str, Recipe]]

_PLAIN = Form()
_QUANTIZED = ("int8", "int8-static", "block4")
# Faults that stand clear of 16-bit rounding and of 8-bit steps.
_GROSS = (
    "heads-merged-untransposed",
    "value-heads-shifted",
    "scores-unscaled",
    "activation-replaced",
)
_GROSS_IN_GRAPH = ("weight-transposed", "output-doubled", "weight-rows-wrong")
_SUBTLE = ("epsilon-large", "scores-slightly-large", "output-slightly-large", "bias-added")


class Planner:
    """`turn` is the architecture's place in its list. What not all get, they get in turns."""

    def __init__(self, architecture: Architecture, survey: Survey, turn: int) -> None:
        self.name = architecture.name
        self.survey = survey
        self.turn = turn
        # SDPA cannot cap its scores.
        attention = survey.attention.values()
        has_sdpa = attention and not any(a.options.get("softcap") for a in attention)
        sdpa = "sdpa" if has_sdpa else "eager"
        self.dynamic = Form("torchscript", sdpa, dynamic=True)
        self.dynamo = Form("dynamo", (sdpa, "eager")[turn % 2], dynamic=turn % 4 < 2)

    def full(self) -> Cases:
        yield from self._precisions()
        yield from self._rewrites()
        yield from self._single_faults()
        yield from self._faults_in_low_precision()
        yield from self._two_faults()
        yield from self._control_flow()
        yield from self._fused_operators()

    def quick(self) -> Cases:
        """Four cases, none of which needs the slow dynamo exporter."""
        low = ("fp16", "int8", "block4", "int8-static")[self.turn % 4]
        yield "healthy-torchscript-dynamic", Recipe(self.dynamic, stripped=True)
        yield f"healthy-{low}", Recipe(_PLAIN, low)
        yield from self._faulty(Recipe(_PLAIN), (self._pick(_SUBTLE, self.turn), "any"))
        yield from self._faulty(
            Recipe(_PLAIN, stripped=True), (self._pick(_GROSS + _GROSS_IN_GRAPH, self.turn), "any")
        )

    def hub(self) -> Cases:
        yield "healthy-torchscript", Recipe(_PLAIN)
        yield "healthy-int8", Recipe(_PLAIN, "int8", stripped=True)
        yield from self._faulty(Recipe(_PLAIN), ("gelu-variant", "all"))
        yield from self._faulty(Recipe(_PLAIN, stripped=True), ("scores-slightly-large", "any"))

    def overflow(self) -> Cases:
        """For references whose last MLP gives values too large for fp16, or for their squares.

        ONNX Runtime's CPU runs most fp16 operators in fp32. An overflow is real there only if
        the tensor reaches a true fp16 kernel, such as a fused norm.
        """
        yield "healthy-torchscript", Recipe(_PLAIN)
        if self.name.endswith("massive"):
            yield "healthy-fp16", Recipe(_PLAIN, "fp16")
            return
        yield "healthy-bf16", Recipe(_PLAIN, "bf16")
        fault = Fault(OVERFLOW, (self.survey.mlps()[-1][1],))
        if styles := STYLES.get(self.survey.model.config.model_type):
            ways = [(Form("contrib", style, True), "fp16-converted") for style in styles]
        else:
            ways = [(_PLAIN, "fp16-converted"), (_PLAIN, "fp16")]
        for index, (form, precision) in enumerate(ways):
            recipe = Recipe(form, precision, stripped=index == 1, faults=(fault,))
            yield f"overflow-{precision}-{form.attention}", recipe

    def _precisions(self) -> Cases:
        yield "healthy-torchscript", Recipe(_PLAIN)
        yield "healthy-torchscript-dynamic", Recipe(self.dynamic, stripped=True)
        yield "healthy-dynamo", Recipe(self.dynamo, stripped=self.turn % 3 == 2)
        half = ("fp16", "bf16")[self.turn % 2]
        yield f"healthy-{half}", Recipe(_PLAIN, half, stripped=self.turn % 3 == 1)
        for index, precision in enumerate(("fp16-converted", *_QUANTIZED)):
            yield f"healthy-{precision}", self._varied(index, precision)

    def _rewrites(self) -> Cases:
        shared = ("permuted-mlp", "permuted-qk", "mask-fill", "fused-qkv", "optimizer", "gptq")
        for index, name in enumerate(dict.fromkeys((*shared, *REWRITES))):
            turn = index + self.turn
            if name in shared and turn % 2:
                continue
            if name in REWRITES and not REWRITES[name].fits(self.survey):
                continue
            precision = "block4" if name in ("awq", "gptq") else "fp32"
            recipe = Recipe(_PLAIN, precision, name, stripped=turn % 4 > 1)
            yield f"healthy-{name}", recipe
            if precision == "fp32" and turn % 3 == 0:
                yield from self._faulty(recipe, (self._pick(_GROSS + _SUBTLE[:2], turn), "any"))

    def _single_faults(self) -> Cases:
        for index, kind in enumerate(KINDS.values()):
            turn = index + self.turn
            # A model without attention has few places for faults, so it takes every kind.
            not_its_turn = kind.common and turn % 3 and self.survey.attention
            if kind.stage == "contrib" or not_its_turn:
                continue
            rng = seeded(self.name, kind.name)
            if kind.stage == "code":
                recipe = Recipe(Form(dynamic=rng.random() < 0.3), stripped=rng.random() < 0.35)
            else:
                precision = "fp32" if kind.stage == "graph" else kind.stage
                recipe = self._varied(int(rng.integers(6)), precision)
            yield from self._faulty(recipe, (kind.name, "all" if rng.random() < 0.3 else "any"))

    def _faults_in_low_precision(self) -> Cases:
        turn = self.turn
        half = Recipe(_PLAIN, ("bf16", "fp16")[turn % 2], stripped=turn % 3 == 0)
        yield from self._faulty(half, (self._pick(_GROSS, turn), "any"))
        converted = self._varied(1, "fp16-converted")
        yield from self._faulty(converted, (self._pick(_GROSS_IN_GRAPH, turn), "any"))
        quantized = Recipe(_PLAIN, _QUANTIZED[turn % 3], stripped=turn % 2 == 0)
        # Static int8 rounds the activations that a subtle fault would show in.
        names = _GROSS if quantized.precision == "int8-static" else _SUBTLE
        yield from self._faulty(quantized, (self._pick(names, turn // 3), "any"))
        if turn % 4 == 1:
            yield from self._faulty(Recipe(_PLAIN, "fp16"), ("gelu-variant", "all"))

    def _two_faults(self) -> Cases:
        gross = self._pick(_GROSS + _GROSS_IN_GRAPH, self.turn)
        recipe = Recipe(_PLAIN, stripped=self.turn % 2 == 1)
        yield from self._faulty(recipe, (gross, "first"), (self._pick(_SUBTLE, self.turn), "last"))

    def _control_flow(self) -> Cases:
        if self.name not in ("llama", "phi", "vit"):
            return
        inside = next(p for p in self.survey.linears() if parent(p) == last_mlp(self.survey))
        for rewrite, name in (("if-body", "output-slightly-large"), ("loop-body", "bias-added")):
            recipe = Recipe(_PLAIN, rewrite=rewrite, stripped=self.name == "phi")
            yield f"healthy-{rewrite}", recipe
            yield f"{name}-{rewrite}", replace(recipe, faults=(Fault(KINDS[name], (inside,)),))

    def _fused_operators(self) -> Cases:
        forms = [Form("contrib", style, dynamic=True) for style in STYLES.get(self.name, ())]
        if not forms:
            return
        for index, form in enumerate(forms):
            yield f"healthy-{form.attention}", Recipe(form, stripped=index == 1)
        yield f"healthy-{forms[0].attention}-block4", Recipe(forms[0], "block4")
        names = [name for name, kind in KINDS.items() if kind.stage == "contrib"]
        for index, name in enumerate(names):
            recipe = Recipe(forms[index % len(forms)], stripped=index % 3 == 2)
            yield from self._faulty(recipe, (name, ("any", "all")[(index + self.turn) % 2]))

    def _varied(self, index: int, precision: str) -> Recipe:
        """Goes through the three shared exports, stripped and not."""
        turn = index + self.turn
        form = (self.dynamo, _PLAIN, self.dynamo, self.dynamic)[turn % 4]
        return Recipe(form, precision, stripped=turn % 3 == 0)

    def _pick(self, names: tuple[str, ...], turn: int) -> str:
        possible = [name for name in names if KINDS[name].targets(self.survey)]
        return possible[turn % len(possible)]

    def _faulty(self, recipe: Recipe, *choices: tuple[str, str]) -> Cases:
        """The recipe with a fault for each (kind, where), if the model has a place for each."""
        if not all(KINDS[name].targets(self.survey) for name, _ in choices):
            return
        words = ["-and-".join(name for name, _ in choices), recipe.precision, recipe.rewrite]
        name = "-".join(word for word in words if word not in (None, "fp32"))
        rng = seeded(self.name, name, "place")
        faults = tuple(choose(KINDS[kind], self.survey, where, rng) for kind, where in choices)
        yield name, replace(recipe, faults=faults)
