"""Writes the corpus to a folder, keeping the cases that are already there."""

import json
import logging
import math
import time
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers

from testkit.corpus import development, generation, held_out, outputs
from testkit.corpus.architecture import Architecture
from testkit.corpus.graph import NotApplicableError
from testkit.corpus.plan import Cases, Planner
from testkit.corpus.porter import Porter, Recipe

# Healthy fp32 ports stay well under this relative error, so a smaller change is no fault.
ROUNDING = 1e-5
# Past this error the right verdict on a faithful port is inconclusive, not a pass.
HALF_WRONG = 0.5

# A dropped port cannot carry its label; a skipped one had no place for its edit. Each leaves a
# file with that suffix, holding the reason.
_OUTCOMES = ("healthy", "faulty", "dropped", "skipped")
_QUICK = ("llama", "gpt2", "bert", "resnet")


class DroppedError(Exception):
    """The port was made, but cannot carry its label."""


def build(folder: Path, split: str, quick: bool, only: str) -> None:
    _quieten()
    torch.set_num_threads(1)
    for turn, architecture in _architectures(split, quick):
        if "/" in only and not fnmatch(architecture.name, only.partition("/")[0]):
            continue
        start = time.monotonic()
        porter = Porter(architecture)
        counts: Counter[str] = Counter()
        for name, recipe in _cases(Planner(architecture, porter.survey, turn), architecture, quick):
            if fnmatch(f"{architecture.name}/{name}", only):
                counts[_build_case(folder / architecture.name, name, recipe, porter)] += 1
        if counts:
            tally = " ".join(f"{counts[outcome]:3} {outcome}" for outcome in _OUTCOMES)
            print(f"{architecture.name:20} {tally} {time.monotonic() - start:5.0f} s", flush=True)
    if not quick and split in ("all", "generation"):
        generation.build(folder, only)


def _architectures(split: str, quick: bool) -> list[tuple[int, Architecture]]:
    if quick:
        chosen = [a for a in development.SEEDED if a.name in _QUICK]
    else:
        chosen = [
            *development.SEEDED,
            *development.LARGE_VALUED,
            *development.HUB,
            *held_out.SEEDED,
        ]
    return [(turn, a) for turn, a in enumerate(chosen) if split in ("all", a.split)]


def _cases(planner: Planner, architecture: Architecture, quick: bool) -> Cases:
    if quick:
        return ((f"quick-{name}", recipe) for name, recipe in planner.quick())
    if architecture in development.LARGE_VALUED:
        return planner.overflow()
    return planner.hub() if architecture.hub_id else planner.full()


def _build_case(folder: Path, name: str, recipe: Recipe, porter: Porter) -> str:
    """Writes one case unless it exists, and returns which of `_OUTCOMES` it is."""
    label, dropped, skipped = (folder / f"{name}.{end}" for end in ("json", "dropped", "skipped"))
    if not any(path.exists() for path in (label, dropped, skipped)):
        _write_reference(folder, porter)
        try:
            changes = [porter.change(recipe, fault) for fault in recipe.faults]
            _require_effect(recipe, changes)
            model = porter.make(recipe)
            record = _describe(recipe, porter, changes, porter.run(recipe, model))
        except NotApplicableError as reason:
            skipped.write_text(f"{reason}\n")
        except DroppedError as reason:
            dropped.write_text(f"{reason}\n")
        else:
            onnx.save(model, folder / f"{name}.onnx")
            # The label comes last and whole, since it marks the case as done.
            partial = folder / f"{name}.partial"
            partial.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n")
            partial.replace(label)
    if not label.exists():
        return "dropped" if dropped.exists() else "skipped"
    return "faulty" if recipe.faults else "healthy"


def _write_reference(folder: Path, porter: Porter) -> None:
    if (folder / "inputs.npz").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if not porter.architecture.hub_id:
        porter.reference.model.save_pretrained(folder / "reference")
    np.savez(folder / "inputs.npz", **porter.inputs)


def _require_effect(recipe: Recipe, changes: list[float]) -> None:
    for fault, change in zip(recipe.faults, changes, strict=True):
        # An engine that computes fp16 graphs in fp32 can hide an overflow, leaving only rounding.
        least = 0.05 if fault.kind.cause == "overflow" else ROUNDING
        if change < least:
            raise DroppedError(f"{fault.kind.name} changes the outputs by only {change:.1e}")


def _describe(
    recipe: Recipe, porter: Porter, changes: list[float], result: dict[str, np.ndarray]
) -> dict[str, Any]:
    architecture = porter.architecture
    error = outputs.relative_error(porter.expected, result)
    if not recipe.faults and error > (ROUNDING if recipe.precision == "fp32" else HALF_WRONG):
        raise DroppedError(f"meant to be healthy, but the outputs are off by {error:.1e}")
    if recipe.faults and error < ROUNDING:
        raise DroppedError("the export lost the fault")
    faults = [
        {
            "kind": fault.kind.name,
            "cause": fault.kind.cause,
            "modules": fault.kind.blame(porter.survey, list(fault.paths)),
            "description": fault.kind.description,
            "planted_in": "code" if fault.kind.stage == "code" else "graph",
            "change": _finite(change),
        }
        for fault, change in zip(recipe.faults, changes, strict=True)
    ]
    return {
        "architecture": architecture.name,
        "split": architecture.split,
        "hub_id": architecture.hub_id,
        "exporter": recipe.form.exporter,
        "attention": recipe.form.attention,
        "dynamic": recipe.form.dynamic,
        "precision": recipe.precision,
        "stripped": recipe.stripped,
        "rewrite": recipe.rewrite,
        "faults": faults,
        "output_error": _finite(error),
        "passed_gates": outputs.passed_gates(porter.expected, result),
    }


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _quieten() -> None:
    """The exporters and quantizers warn at length about things that the build measures anyway."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
