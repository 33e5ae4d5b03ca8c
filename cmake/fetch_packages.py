"""Unpacks conda-forge packages, without their dependencies, into a prefix for the build.

python cmake/fetch_packages.py PREFIX SPEC...
"""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

from rattler import MatchSpec, VirtualPackage, install, solve


async def fetch(prefix: Path, specs: list[str]) -> None:
    wanted = []
    # One solve each: the packages are never loaded together, so their pins need not agree.
    for spec in map(MatchSpec, specs):
        records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
        wanted += [record for record in records if spec.matches(record)]
    prefix.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix) as staging:
        await install(wanted, target_prefix=staging, show_progress=False)
        # Without zlib's shared library the linker takes the static one.
        unwanted = shutil.ignore_patterns("libz.so*", "libz*.dylib", "libonnxruntime*")
        shutil.copytree(staging, prefix, ignore=unwanted, dirs_exist_ok=True)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads cannot be stopped, and may crash an interpreter that is shutting down.
    os._exit(0)
