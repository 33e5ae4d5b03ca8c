"""Installs a program from conda-forge, with all that it needs, for the tests to run.

python scripts/install_program.py PREFIX SPEC...
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(prefix: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    try:
        await install(records, target_prefix=prefix, show_progress=False)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)  # make takes the folder for a finished one
        raise


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    # rattler's threads cannot be stopped, and may crash an interpreter that is shutting down.
    os._exit(0)
