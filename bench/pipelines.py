"""Writes a pipeline, and prints how far its real runtime is from transformers.

python -m bench.pipelines gemma3 build/gemma3
"""

import argparse
from pathlib import Path

from testkit.pipelines import MAKERS, runtime


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pipelines", description=__doc__)
    parser.add_argument("name", choices=MAKERS)
    parser.add_argument("folder", type=Path, help="must not exist")
    arguments = parser.parse_args()
    print(runtime.measure(MAKERS[arguments.name](arguments.folder)))


if __name__ == "__main__":
    main()
