"""Checks models that hit publicly reported ONNX Runtime bugs, and runs each reproducer.

    python -m bench.engine_bugs [--driftline COMMAND] [--write DIR]

Installs the release that each bug needs into a temporary folder. Exits with 1 unless every check
names the pass or operator and every reproducer fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from testkit import engine_bugs


def run(case: engine_bugs.Case, command: str, root: Path) -> bool:
    release, folder = root / case.version, root / case.name
    if not release.exists():
        install = [
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            release,
            f"onnxruntime=={case.version}",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    folder.mkdir()
    case.write(folder)
    path = os.pathsep.join(filter(None, [str(release), os.getenv("PYTHONPATH")]))
    options = {"env": {**os.environ, "PYTHONPATH": path}, "capture_output": True, "text": True}
    words = [command, "check", f"{engine_bugs.__file__}:{case.name}", folder / "model.onnx"]
    words += ["--inputs", folder / "inputs.npz", "--reproducer", folder / "bug", "--json", "-"]
    checked = subprocess.run(words, check=False, **options)
    print(f"{case.name} ({case.report})\n{checked.stderr}")
    faults = json.loads(checked.stdout).get("faults", [])
    named = [
        (f["cause"], case.culprit in f["passes"] or case.culprit in f["summary"]) for f in faults
    ]
    script = subprocess.run([sys.executable, folder / "bug/reproduce.py"], check=False, **options)
    print(script.stdout + script.stderr)
    return named == [(case.cause, True)] and script.returncode == 1 and not script.stderr


def main() -> int:
    parser = argparse.ArgumentParser(description="Check models that hit real ONNX Runtime bugs.")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    parser.add_argument("--write", type=Path, metavar="DIR", help="only write each case's files")
    arguments = parser.parse_args()
    if arguments.write:
        for case in engine_bugs.CASES:
            case.write(arguments.write / case.name)
        return 0
    with tempfile.TemporaryDirectory() as root:
        results = [run(case, arguments.driftline, Path(root)) for case in engine_bugs.CASES]
    print(f"{sum(results)} of {len(results)} bugs named and reproduced")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
