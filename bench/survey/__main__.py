"""Runs real writers over models that we did not design, and grades `check` on what they write.

Each port is kept under DIR/ports with its reports, and gets a line in DIR/results.jsonl. A second
run resumes. DIR/misses.txt has each wrong answer, with commands that reproduce it.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

for variable in ("HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
    os.environ[variable] = "1"
# A pool of threads does not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"

from bench.survey import report, runner, writers  # noqa: E402


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.survey", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR")
    add("--seed", type=int, default=0, help="of weights, inputs, faults and the order of cases")
    add("--size", type=int, help="architectures for each writer; all by default")
    add("--writer", action="append", choices=writers.MODULES, help="all by default")
    add("--only", action="append", default=[], metavar="GLOB", help="of an architecture or a case")
    add("--split", choices=runner.SPLITS, default="development")
    add("--seconds", type=float, default=180, help="the limit for one port")
    add("--gigabytes", type=float, default=5, help="the limit for one port")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--rescore", action="store_true", help="judge the stored ports again, and write none")
    mode("--rescore-misses", action="store_true", help="only those that got a wrong answer")
    mode("--retry", action="store_true", help="also try again the cases that gave no port")
    mode("--rewrite", action="store_true", help="write and judge each port afresh")
    mode("--table", action="store_true", help="only print the table")
    add("--child", choices=writers.MODULES, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_writer(name: str, options: argparse.Namespace, selection: runner.Selection) -> None:
    root, records = options.folder, runner.load(options.folder)
    limits = runner.Limits(options.seconds, options.gigabytes * 1e9)
    try:
        cases = selection.cases(name)
    except ImportError as error:
        print(f"skipped {name}: {error}; `make survey` installs it", file=sys.stderr)
        return
    for case in cases:
        known = None if options.rewrite else records.get(case)
        written = known is not None and bool(known.get("port"))
        if options.rescore or options.rescore_misses:
            due = written and (options.rescore or report.misses(known))
        else:
            due = known is None or (options.retry and not written)
        if not due:
            continue
        record = runner.run(case, root, known if written else None, limits)
        runner.append(root, record)
        with (root / "misses.txt").open("a") as file:
            file.write(report.account(case, record, root))
        outcome = ", ".join(report.misses(record).values()) or record["status"]
        print(f"{case.name}: {outcome} ({record['seconds']} s)", file=sys.stderr)


def run_apart(name: str) -> None:
    """With its own packages, which must not change how the other writers behave."""
    path = os.pathsep.join(filter(None, [writers.search_path(name), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", "bench.survey", *sys.argv[1:], "--child", name]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as child:
        try:
            if child.wait():
                sys.exit(f"error: the survey of {name} ended with {child.returncode}")
        finally:
            child.terminate()


def main() -> None:
    options = parse()
    # As an exception, so that the running case's processes are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    root = options.folder = options.folder.absolute()
    root.mkdir(parents=True, exist_ok=True)
    selection = runner.Selection(options.seed, options.size, options.only, options.split)
    if options.child:
        run_writer(options.child, options, selection)
        return
    names = options.writer or list(writers.MODULES)
    stored = {case.writer for case in runner.load(root) if selection.admits(case)}
    for name in [] if options.table else names:
        if (options.rescore or options.rescore_misses) and name not in stored:
            continue
        if writers.search_path(name):
            run_apart(name)
        else:
            run_writer(name, options, selection)
    records = runner.load(root)
    accounts = (report.account(case, record, root) for case, record in records.items())
    (root / "misses.txt").write_text("".join(accounts))
    shown = {c: r for c, r in records.items() if c.writer in names and selection.admits(c)}
    print(report.table(shown))


if __name__ == "__main__":
    main()
