"""The manual's examples run as they are written, and its links lead somewhere.

A page's blocks run in order, in one folder that gets the files of stand_ins.py as they are named.
A command must exit with 0, or in a `console` block, with the code of the verdict that it shows. A
comment on the line above a block changes that:

    <!-- exit 1 -->
    <!-- not run: it needs a GPU -->    (the options of its `driftline` commands are still checked)
"""

import functools
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import stand_ins
from driftline import command
from tools import require_llama_cpp

ROOT = stand_ins.ROOT
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
VERDICTS = {"FAIL": 1, "INCONCLUSIVE": 3}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@dataclass
class Block:
    place: str
    mark: str
    language: str
    text: str

    def commands(self):
        """Each command, with the exit code that the page leads a reader to expect."""
        joined = self.text.replace("\\\n", " ")
        stated = int(self.mark.removeprefix("exit ")) if self.mark.startswith("exit ") else 0
        if self.language == "console":
            shown = re.findall(r"^\$ (.*)\n(\w*)", joined, re.M)
            return [(line, VERDICTS.get(word, stated)) for line, word in shown]
        lines = joined.splitlines() if self.language in ("sh", "bash", "shell") else []
        return [(line, stated) for line in lines if shlex.split(line, comments=True)]


def blocks(page):
    text = page.read_text()
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        yield Block(f"{page.name}:{line}", *found.groups(""))


def provide(folder, words):
    """Makes each stand-in that is named, unless as the output."""
    for before, word in zip(["", *words], words, strict=False):
        if before not in ("-o", "--output"):
            for name in word.split():
                stand_ins.need(folder, name.split(":")[0].removeprefix("./").strip("~/"))


def run(line, folder):
    """Returns the exit code and the output. To spare each command PyTorch's start-up, this process
    serves the reference wherever no shell is needed."""
    words = shlex.split(line, comments=True)
    provide(folder, words)
    if words[0] != "driftline" or {"|", ">", "&&", "||"} & set(words):
        done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr
    words = [re.sub("^~", str(folder), word) for word in words[1:]]
    log = folder.parent / "output.txt"
    return command.execute(words, log), log.read_text()


@pytest.fixture
def folder(driftline, tmp_path, monkeypatch):
    """The current folder, with `driftline` and this `python` on the PATH."""
    for name, value in driftline.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DRIFTLINE_BINARY", str(driftline.binary))
    monkeypatch.setenv("PATH", f"{driftline.binary.parent}:{Path(sys.executable).parent}", ":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), ":")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@each_page
def test_examples_run(page, folder):
    runnable = [block for block in blocks(page) if not block.mark.startswith("not run: ")]
    if any(".gguf" in line for block in runnable for line, _ in block.commands()):
        require_llama_cpp()
    variables = stand_ins.variables()
    for block in runnable:
        if block.language == "python":
            provide(folder, re.findall(r'"([^"\n]+)"', block.text))
            exec(compile(block.text, block.place, "exec"), variables)
        for line, expected in block.commands():
            code, output = run(line, folder)
            assert code == expected, f"{block.place}: {line}\n{output}"


def test_the_contract_that_is_shown_is_met(folder):
    [shown] = (b.text for b in blocks(ROOT / "docs/precision.md") if b.language == "toml")
    (folder / "contract.toml").write_text(shown)
    provide(folder, re.findall(r'"([^"\n]+)"', shown))
    code, output = run("driftline check checkpoint model.onnx --contract contract.toml", folder)
    assert code == 0 and "the test passed" in output, output


@pytest.fixture(scope="module")
def options(driftline):
    """`options("check")` are those that its --help lists."""

    @functools.cache
    def listed(name):
        result = driftline(name, "--help")
        assert result.returncode == 0, f"there is no command `{name}`"
        return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", result.stdout.split("Examples:")[0]))

    return listed


@each_page
def test_every_command_that_is_named_has_the_options_given_to_it(page, options):
    lines = [line for block in blocks(page) for line, _ in block.commands()]
    lines += re.findall(r"`(driftline [a-z][^`]*)`", FENCE.sub("", page.read_text()))
    for line in lines:
        words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
        if words[0] == "driftline":
            given = {word.split("=")[0] for word in words if re.match("--?[a-z]", word)}
            assert given <= options(words[1]), f"{page.name}: {line}"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
