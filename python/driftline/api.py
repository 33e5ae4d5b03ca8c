"""Runs the native command from Python, lending it this process's PyTorch."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from driftline.cli import binary_path
from driftline.errors import Error
from driftline.reference.server import serve

if TYPE_CHECKING:
    import torch

Precision = Literal[
    "fp32", "fp16", "bf16", "int8", "int8-static", "block8", "block4", "block8-int8", "block4-int8"
]
Objective = Literal["size", "memory", "device-memory", "setup", "latency", "throughput"]


@dataclass(frozen=True)
class Result:
    """A verdict: the exit code, the terminal report and the JSON report."""

    exit_code: int
    text: str
    data: dict[str, Any]

    def __str__(self) -> str:
        return self.text


def check(
    reference: "str | os.PathLike[str] | torch.nn.Module",
    candidate: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | None = None,
    **options: object,
) -> Result:
    """Runs `driftline check`. Options are its flags: `threads=1` is `--threads 1`.

    Raises Error where the command would exit with 2.
    """
    loads = 2 if options.get("again") else 1  # a few layers, then the whole model
    return _command("check", reference, [candidate], {"inputs": inputs, **options}, loads)


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    precision: Precision,
    *,
    keep_fp32: Sequence[str | int] = (),
    inputs: str | os.PathLike[str] | None = None,
    **options: object,
) -> Result:
    """Runs `driftline convert`. `inputs` calibrate it; other options are as for `check`."""
    given = {"output": output, "precision": precision, "keep_fp32": keep_fp32, "inputs": inputs}
    return _command("convert", model, [], given | options)


def tune(
    reference: "str | os.PathLike[str] | torch.nn.Module",
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | None = None,
    *,
    objective: Objective,
    max_kl: float | None = None,
    max_error: float | None = None,
    min_top1: float | None = None,
    test: str | None = None,
    contract: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    **options: object,
) -> Result:
    """Runs `driftline tune`. Other options are as for `check`; a list repeats its flag."""
    given = {"output": output, "inputs": inputs, "objective": objective, "budget": budget}
    gate = {"max_kl": max_kl, "max_error": max_error, "min_top1": min_top1}
    terms = {**given, **gate, "test": test, "contract": contract, **options}
    return _command("tune", reference, [model], terms, references=2)


def _command(
    name: str,
    first: object,
    rest: list[str | os.PathLike[str]],
    options: Mapping[str, object],
    references: int = 1,
) -> Result:
    """`first` is a name, or the module that stands for it. It is loaded `references` times."""
    named = isinstance(first, str | os.PathLike)
    flags = []
    for key, given in options.items():
        flag = "--" + key.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                flags.append(flag)
            elif value is not None and value is not False:
                flags += [flag, str(value)]
    with tempfile.TemporaryDirectory(prefix="driftline-") as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "report.txt")
        label = str(first) if named else type(first).__name__
        command = [name, *flags, "--json", str(report), "--", label]
        command += [os.fspath(path) for path in rest]
        code = _run(command, log, None if named else first, references)
        text = log.read_text(encoding="utf-8")
        data = json.loads(report.read_text(encoding="utf-8")) if report.exists() else {}
    if "error" in data:
        raise Error(**{key: value or "" for key, value in data["error"].items()})
    if not data:
        raise Error(f"driftline stopped with status {code}", help="see its standard error")
    return Result(code, text, data)


def _run(command: list[str], log: Path, module: object, references: int) -> int:
    with ExitStack() as opened:
        pairs = [socket.socketpair() for _ in range(references)]
        for pair in pairs:
            for end in pair:
                opened.enter_context(end)
        lent = [theirs.fileno() for _, theirs in pairs]
        environment = {
            **os.environ,
            "DRIFTLINE_PYTHON": sys.executable,
            "DRIFTLINE_REFERENCE_SOCKET": " ".join(map(str, lent)),
        }
        process = subprocess.Popen(
            [binary_path(), *command],
            env=environment,
            stdout=opened.enter_context(log.open("wb")),
            pass_fds=lent,
        )
        try:
            for _, theirs in pairs:
                theirs.close()
            for ours, _ in pairs:
                serve(ours, module)
        except BaseException:
            process.terminate()
            raise
        finally:
            code = process.wait()
    return code
