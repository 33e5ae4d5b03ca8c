"""Runs the checker on a built corpus and prints its rates beside those of fixed gates."""

import json
import sys
import time
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path

from bench.corpus.grade import Grade, Record, grade

# The least share of faulty ports that each rate must reach. No false alarm, no healthy port
# left unjudged and no wrong cause marked proven are allowed.
TARGETS = {"detected": 0.98, "right_module": 0.95, "right_cause": 0.85}


@dataclass(frozen=True)
class Result:
    name: str
    case: Record
    report: Record
    grade: Grade
    seconds: float


def score(folder: Path, split: str, only: str, json_path: Path | None) -> int:
    """Returns 0 if every split meets the targets, 1 if not, and 2 if no case was found."""
    results = []
    for label in sorted(folder.glob("*/*.json")):
        name = f"{label.parent.name}/{label.stem}"
        if label.suffixes[-2:] == [".report", ".json"] or not fnmatch(name, only):
            continue
        case = json.loads(label.read_text())
        if split in ("all", case["split"]):
            results.append(_check(name, label, case))
            if _missed(results[-1]):
                print(_miss_line(results[-1]), flush=True)
    if not results:
        print(f"error: no matching case in {folder}; run `build` first", file=sys.stderr)
        return 2
    splits = {}
    for name in sorted({result.case["split"] for result in results}):
        splits[name] = _summarise([result for result in results if result.case["split"] == name])
        _print_split(name, splits[name])
    if json_path:
        cases = {r.name: asdict(r.grade) | {"seconds": round(r.seconds, 2)} for r in results}
        json_path.write_text(json.dumps({"splits": splits, "cases": cases}, indent=1) + "\n")
    return int(any(summary["missed_targets"] for summary in splits.values()))


def _check(name: str, label: Path, case: Record) -> Result:
    import driftline

    reference = case["hub_id"] or str(label.parent / "reference")
    port = label.parent / case.get("port", f"{label.stem}.onnx")
    inputs = label.parent / "inputs.npz"
    given = inputs if inputs.exists() else None
    start = time.monotonic()
    try:
        report = driftline.check(reference, port, given, threads=1, decode=case.get("decode")).data
    except Exception as error:
        # A bug in the checker costs it this case, just as `driftline.Error` does.
        report = {"verdict": "error", "error": f"{type(error).__name__}: {error}"}
    seconds = time.monotonic() - start
    label.with_suffix(".report.json").write_text(json.dumps(report, indent=1) + "\n")
    return Result(name, case, report, grade(case, report), seconds)


def _missed(result: Result) -> bool:
    if not result.case["faults"]:
        return result.grade.verdict != "pass"
    return result.grade != Grade("fail", right_module=True, right_cause=True)


def _miss_line(result: Result) -> str:
    def places(modules: list[str]) -> str:
        shown = ", ".join(module or "(root)" for module in modules[:4])
        return shown + (f" and {len(modules) - 4} more" if len(modules) > 4 else "")

    expected = [f"{f['cause']} at {places(f['modules'][0])}" for f in result.case["faults"]]
    reported = [
        f"{f['cause']}{' (proven)' if f.get('proven') else ''} at {places(f['modules'])}"
        + (f", step {f['step']}" if f["step"] else "")
        for f in result.report.get("faults", [])
    ]
    if len(reported) > 3:
        reported[3:] = [f"{len(reported) - 3} more"]
    detail = result.report.get("error", "").partition("\n")[0] or "; ".join(reported)
    return (
        f"MISS {result.name}: expected {'; '.join(expected) or 'pass'}, "
        f"got {result.grade.verdict}{f': {detail}' if detail else ''}"
    )


def _count(results: list[Result]) -> dict[str, int]:
    healthy = [result.grade.verdict for result in results if not result.case["faults"]]
    faulty = [result.grade for result in results if result.case["faults"]]
    return {
        "healthy": len(healthy),
        "false_alarms": healthy.count("fail"),
        "healthy_inconclusive": healthy.count("inconclusive"),
        "healthy_errors": healthy.count("error"),
        "faulty": len(faulty),
        "detected": sum(g.verdict == "fail" for g in faulty),
        "right_module": sum(g.right_module for g in faulty),
        "right_cause": sum(g.right_cause for g in faulty),
        "faulty_inconclusive": sum(g.verdict == "inconclusive" for g in faulty),
        "faulty_errors": sum(g.verdict == "error" for g in faulty),
        "wrongly_proven": sum(result.grade.wrongly_proven for result in results),
    }


def _summarise(results: list[Result]) -> Record:
    total = _count(results)
    never = ("false_alarms", "healthy_inconclusive", "healthy_errors", "wrongly_proven")
    missed = [name for name in never if total[name]]
    missed += [name for name, share in TARGETS.items() if total[name] < share * total["faulty"]]
    gates = {}
    for gate in results[0].case["passed_gates"]:
        failed = [bool(r.case["faults"]) for r in results if not r.case["passed_gates"][gate]]
        gates[gate] = {"false_alarms": failed.count(False), "detected": failed.count(True)}
    precisions = {
        precision: _count([r for r in results if r.case["precision"] == precision])
        for precision in sorted({result.case["precision"] for result in results})
    }
    return {"all": total, "precisions": precisions, "gates": gates, "missed_targets": missed}


def _print_split(name: str, summary: Record) -> None:
    total = summary["all"]
    columns = {"all": total} | summary["precisions"]
    widths = [max(len(title), 10) + 2 for title in columns]
    print(f"\n{name:21}" + "".join(f"{t:>{w}}" for t, w in zip(columns, widths, strict=True)))
    for row in total:
        cells = (_cell(counts, row) for counts in columns.values())
        line = "".join(f"{cell:>{w}}" for cell, w in zip(cells, widths, strict=True))
        print(f"{row.replace('_', ' '):21}{line}")
    if summary["gates"]:
        print(f"\n{'fixed gate':21}{'false alarms':>14}{'detected':>14}")
    for gate, counts in summary["gates"].items():
        cells = (_cell(total | counts, row) for row in ("false_alarms", "detected"))
        print(f"{gate:21}" + "".join(f"{cell:>14}" for cell in cells))
    missed = ", ".join(summary["missed_targets"]).replace("_", " ")
    print(f"\nTargets missed: {missed}" if missed else "\nEvery target is met.")


def _cell(counts: dict[str, int], row: str) -> str:
    whole = counts["faulty"] if row in TARGETS else counts["healthy"] * (row == "false_alarms")
    return f"{counts[row]} {counts[row] / whole:6.1%}" if whole else str(counts[row])
