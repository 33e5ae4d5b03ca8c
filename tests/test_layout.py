"""What the tests and the benchmarks share is in testkit, which stands on neither."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# pytest lets a test import its neighbours by their bare names.
TESTS = {"tests", *(path.stem for path in ROOT.glob("tests/*.py"))}
FORBIDDEN = {"tests": {"bench"}, "bench": TESTS, "testkit": {"bench", *TESTS}}


def imported(node):
    if isinstance(node, ast.Import):
        return {alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.ImportFrom) and not node.level:
        return {node.module.partition(".")[0]}
    return set()


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_neither_imports_the_others_nor_edits_the_search_path(folder):
    offences = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if imported(node) & FORBIDDEN[folder]
        or (isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path")
    ]
    assert offences == []
