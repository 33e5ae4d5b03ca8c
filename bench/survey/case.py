"""Takes one case from its reference to its grades."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import driftline
import driftline.reference.loading  # once, before the forks
from bench.survey import faults, onnx_ports, writers
from bench.survey.port import (
    FP32_LIMIT,
    QUANTIZED_LIMIT,
    Port,
    Reference,
    relative_error,
    stable_hash,
)

Record = dict[str, Any]

# Lets the command itself be run on a port: `driftline check reference.py:faulty model.onnx`.
REFERENCE_FILE = """from bench.survey import writers
from bench.survey.faults import Fault, plant


def healthy():
    reference = writers.load({case.writer!r}).reference({case.architecture!r}, {case.seed})
    return reference.module, reference.inputs


def faulty():
    module, inputs = healthy()
    plant(module, {fault!r})
    return module, inputs
"""


@dataclass(frozen=True)
class Case:
    writer: str
    architecture: str
    variant: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.writer}/{self.architecture}/{self.variant}"

    def folder(self, root: Path) -> Path:
        return root / "ports" / f"{self.name}-{self.seed}"


def survey(case: Case, root: Path, known: Record | None, note: Callable[..., None]) -> None:
    """Before each stage, `note` is told what to record if the stage never ends.

    With the record of an earlier run as `known`, its port and its fault are judged again.
    """
    writer, folder = writers.load(case.writer), case.folder(root)
    if known:
        note(**{key: known.get(key) for key in ("status", "port", "fault")}, healthy="died")
        reference = writer.reference(case.architecture, case.seed)
        if known.get("digest") not in (None, reference.digest()):
            note(status="no model", port=None)
            raise ValueError("the reference has changed since its port was written; use --retry")
        port = Port(**known["port"])
        fault = known["fault"] and faults.Fault(**known["fault"])
    else:
        note(status="no model")
        reference = writer.reference(case.architecture, case.seed)
        note(status="not written")
        port = writer.write(reference, case.variant, folder)
        # A writer may have changed the module, and a later run will see a fresh one.
        reference = writer.reference(case.architecture, case.seed)
        status, fault = _status(port), None
        if status in ("healthy", "unconfirmed"):
            fault = faults.choose(reference, port, stable_hash(case.name, case.seed))
        (folder / "reference.py").write_text(REFERENCE_FILE.format(case=case, fault=fault))
        note(status=status, port=asdict(port), fault=fault and asdict(fault), healthy="died")
    note(digest=reference.digest())
    verdict, _ = _check(reference, port, folder, "healthy")
    note(healthy=verdict, faulty=fault and "died")
    if fault:
        faults.plant(reference.module, fault)
        verdict, blamed = _check(reference, port, folder, "faulty")
        note(faulty=verdict, blamed=blamed, right_module=blamed == [fault.module])
        fresh_error = _fresh_error if port.path.endswith(".onnx") else writer.fresh_error
        if fresh_error and port.error is not None:
            note(mending="not mended")
            note(mending=_mend(reference, port, folder, fresh_error))


def _status(port: Port) -> str:
    if port.error is None:
        return "unconfirmed"
    if port.error <= port.limit:
        return "healthy"
    if port.limit >= QUANTIZED_LIMIT and math.isfinite(port.error):
        return "too coarse"  # rounding alone may have done that, so there is no truth to grade by
    return "differs" if math.isfinite(port.error) or "refuses" not in port.note else "not loaded"


def _fresh_error(reference: Reference, path: Path) -> float:
    fresh = reference.varied()
    return relative_error(reference.run(fresh), onnx_ports.run(path, fresh))


def _mend(
    reference: Reference, port: Port, folder: Path, fresh_error: Callable[[Reference, Path], float]
) -> str:
    """Judged on the plain engine, and on inputs that `fix` never had."""
    out, report = folder / "scratch" / f"fixed{Path(port.path).suffix}", folder / "fix.txt"
    options = {"tokenizer": reference.tokenizer, "threads": 1, **port.options}
    result = driftline.fix(reference.module, folder / port.path, out, reference.inputs, **options)
    report.write_text(result.text)
    if result.exit_code != 0:
        return "not mended"
    error = fresh_error(reference, out)
    report.write_text(f"{result.text}plain error {error:.1e}\n")
    if error > max(FP32_LIMIT, 2 * (port.error or 0)):
        return "mended wrongly"
    return "spliced" if any(edit.splice for edit in result.edits) else "edited"


def _check(reference: Reference, port: Port, folder: Path, side: str) -> tuple[str, list[str]]:
    """The verdict and the modules that are blamed. The reports are left in the folder."""
    report = folder / f"{side}.txt"
    report.unlink(missing_ok=True)
    named = port.reference if side == "healthy" else None
    try:
        result = driftline.check(
            named or reference.module,
            folder / port.path,
            reference.inputs,
            tokenizer=None if named else reference.tokenizer,
            threads=1,
            **port.options,
        )
    except driftline.Error as error:
        report.write_text(f"{error}\n")
        return "refused", []
    report.write_text(result.text)
    report.with_suffix(".json").write_text(json.dumps(result.data))
    return result.verdict, sorted({module for fault in result.faults for module in fault.modules})
