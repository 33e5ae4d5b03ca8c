"""Grades one report against one case's labels."""

from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Grade:
    # The report's verdict (pass, fail or inconclusive), or `error` if there is no report.
    verdict: str
    # Each planted fault is named with exactly its modules and step, and nothing else is blamed.
    right_module: bool = False
    # Each planted fault is reported at one of its modules, with its cause and no other.
    right_cause: bool = False
    # Some cause is marked proven that no planted fault has there.
    wrongly_proven: bool = False


def grade(case: Record, report: Record) -> Grade:
    planted, reported = case["faults"], report.get("faults", [])
    wrongly_proven = any(
        entry.get("proven") and entry["cause"] not in _causes_at(entry, planted)
        for entry in reported
    )
    if report["verdict"] != "fail" or not planted:
        return Grade(report["verdict"], wrongly_proven=wrongly_proven)
    blamed = {module for entry in reported for module in entry["modules"]}
    answers: list[set[str]] = [set()]
    for fault in planted:
        answers = [answer | set(modules) for answer in answers for modules in fault["modules"]]
    right_cause = all(
        {entry["cause"] for entry in reported if _overlaps(entry, fault)} == {fault["cause"]}
        for fault in planted
    )
    steps = {entry["step"] for entry in reported} == {fault.get("step", 0) for fault in planted}
    return Grade("fail", blamed in answers and steps, right_cause, wrongly_proven)


def _overlaps(entry: Record, fault: Record) -> bool:
    return any(set(modules) & set(entry["modules"]) for modules in fault["modules"])


def _causes_at(entry: Record, planted: list[Record]) -> set[str]:
    """The causes planted where the entry points. If none is, any planted cause is not wrong."""
    there = [fault for fault in planted if _overlaps(entry, fault)]
    return {fault["cause"] for fault in there or planted}
