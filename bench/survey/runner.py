"""Chooses cases, runs each in a process of its own, and keeps one line of JSON for each."""

import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bench.survey import onnx_ports, writers
from bench.survey.case import Case, Record, survey
from bench.survey.port import stable_hash
from testkit.processes import resident_bytes

SPLITS = ("development", "held-out", "all")


@dataclass(frozen=True)
class Selection:
    seed: int
    size: int | None
    only: list[str]
    split: str

    def cases(self, writer: str) -> list[Case]:
        """In a seeded order, so that a run that is cut short is a fair sample."""
        found = writers.load(writer)
        groups = [
            [Case(writer, name, variant, self.seed) for variant in found.variants]
            for name in sorted(found.architectures(), key=lambda n: stable_hash(n, self.seed))
        ]
        groups = [[case for case in group if self.admits(case)] for group in groups]
        return [case for group in [g for g in groups if g][: self.size] for case in group]

    def admits(self, case: Case) -> bool:
        names = case.name, case.architecture
        named = not self.only or any(fnmatchcase(n, glob) for n in names for glob in self.only)
        return named and case.seed == self.seed and self.split in ("all", split(case.architecture))


@dataclass(frozen=True)
class Limits:
    seconds: float
    bytes: float


def split(architecture: str) -> str:
    """By the name alone, so that every writer and every seed holds out the same ones."""
    return "held-out" if stable_hash(architecture) % 5 == 0 else "development"


def load(root: Path) -> dict[Case, Record]:
    """The last record of each case."""
    records, path = {}, root / "results.jsonl"
    for line in path.read_text().splitlines() if path.exists() else []:
        with contextlib.suppress(json.JSONDecodeError):  # cut short by an interruption
            record = json.loads(line)
            records[Case(**record["case"])] = record
    return records


def append(root: Path, record: Record) -> None:
    with (root / "results.jsonl").open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        lead = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(lead + json.dumps(record).encode() + b"\n")


def run(case: Case, root: Path, known: Record | None, limits: Limits) -> Record:
    folder, started = case.folder(root), time.monotonic()
    if not known:
        shutil.rmtree(folder, ignore_errors=True)
    scratch = folder / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    progress = scratch / "progress.jsonl"
    progress.write_text("")
    if case.variant == "dynamo" and not known:
        onnx_ports.warm_up()
    sys.stdout.flush()
    gc.freeze()  # or the child's collector would copy every page of the parent
    if (child := os.fork()) == 0:
        try:
            _work(case, root, known, progress)
        finally:
            os._exit(0)
    death = _wait(child, limits)
    record = {"case": asdict(case), "status": "no model"}
    for line in progress.read_text().splitlines():
        record |= json.loads(line)
    shutil.rmtree(scratch, ignore_errors=True)
    record |= {"reason": death} if death else {}
    return record | {"seconds": round(time.monotonic() - started, 1)}


def _work(case: Case, root: Path, known: Record | None, progress: Path) -> None:
    def note(**fields: Any) -> None:
        with progress.open("a") as file:
            file.write(json.dumps(fields) + "\n")

    os.setsid()
    log = os.open(case.folder(root) / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        survey(case, root, known, note)
    except BaseException as error:
        traceback.print_exc()
        while error.__cause__:
            error = error.__cause__
        note(reason=f"{type(error).__name__}: {error}"[:600])


def _wait(child: int, limits: Limits) -> str | None:
    """Why it died, if it did. Nothing that it started outlives it."""
    deadline = time.monotonic() + limits.seconds
    try:
        while not (end := os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if time.monotonic() > deadline:
                return f"it ran for over {limits.seconds:g} s"
            if resident_bytes(child) > limits.bytes:
                return f"it took over {limits.bytes / 1e9:g} GB"
            time.sleep(0.05)
        if end.si_code != os.CLD_EXITED:
            return f"it died of signal {end.si_status}"
        return f"it exited with {end.si_status}" if end.si_status else None
    finally:
        os.kill(child, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
