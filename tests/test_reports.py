"""--html, in a real browser; --junit, --markdown and --redact."""

import json
import re
import shlex
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright

import driftline as api
from dumps import write_trace
from ports import edit_weight, mlp, signal
from testkit import engines
from testkit.corpus import decoders, generation
from testkit.corpus.architecture import load
from tools import require

HOSTILE = "</script><img src=x onerror=alert(1)>&\"'|*_\uffff]]>"
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


@pytest.fixture(scope="module")
def browser():
    require(BROWSER, "no Chromium on PATH; `make browser` installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    """Opens a page. It may log no error, and request nothing but itself."""
    pages, complaints = [], []

    def open_page(path, **settings):
        page = browser.new_page(offline=True, **settings)
        pages.append(page)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda what: what.url == path.as_uri() or complaints.append(what))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints


def chart_data(path):
    """The page's data, and each point of its first course as a dictionary."""
    data = json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])
    keys = ["module", "operation", "source", "tensor", "standing", "local", "floor", "accumulated"]
    points = [dict(zip(keys, p, strict=False)) for p in data["courses"][0]["points"]]
    return data, [point | {"module": data["names"][point["module"]]} for point in points]


def two_runs(folder, layers=3, steps=1, names=("attn", "mlp"), wrong=None):
    """Traces that differ by rounding, and in token 5 and channel 9 of the `wrong` record."""
    random = np.random.default_rng(0)
    records = [
        {"name": f"layers.{layer}.{name}", "step": step, "tensor": random.normal(size=(8, 16))}
        for step in range(steps)
        for layer in range(layers)
        for name in names
    ]
    records = [record | {"tensor": record["tensor"].astype(np.float32)} for record in records]
    others = [record | {"tensor": record["tensor"] * np.float32(1 + 2e-7)} for record in records]
    if wrong is not None:
        others[wrong]["tensor"][5, 9] += 3
    return write_trace(folder / "first.trace", records), write_trace(
        folder / "second.trace", others
    )


def faulty_mlp(bench):
    """The second block's last product is wrong in channel 7 alone."""
    model, inputs = mlp(), signal()
    port = bench.export(model, inputs)
    edit_weight(port, "blocks.1.down.bias", lambda bias: bias + (np.arange(32) == 7))
    return model, port, inputs


def test_the_page_of_a_failing_check(bench, visit, tmp_path):
    path = tmp_path / "report.html"
    result = bench.check(*faulty_mlp(bench), html=path)
    (fault,) = result.data["faults"]
    data, points = chart_data(path)
    (at,) = [i for i, point in enumerate(points) if point["standing"] == 1]
    assert points[at]["module"] == "blocks.1.down"
    assert points[at]["local"] == pytest.approx(fault["error"], rel=0.05)
    assert all(point["accumulated"] < 1e-5 for point in points[:at])
    assert all(point["local"] < 1e-5 < point["accumulated"] for point in points[at + 1 :])
    assert points[-1]["accumulated"] == pytest.approx(result.data["outputs"][0]["error"], rel=0.05)
    cells = np.reshape(data["maps"][0]["cells"], (38, 32))
    assert (cells > 1e-3).nonzero()[1].tolist() == [7] * 38

    plain = visit(path, java_script_enabled=False)
    assert plain.inner_text("h1") == "FAIL " + result.data["headline"]
    for key in ("source", "summary", "cause", "node"):
        assert fault[key] in plain.inner_text("#fault-1")

    page = visit(path, viewport={"width": 360, "height": 700})
    page.wait_for_selector("#course .chart .wrong")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.focus("#course .chart")
    assert "blocks.1.down" in page.inner_text("#course .readout")
    page.keyboard.press("Home")
    assert "blocks.0" in page.inner_text("#course .readout")
    assert "channel 7:" in page.inner_text("#maps .readout")
    assert page.is_visible("[title='blocks.1.down'] a[href='#fault-1']")
    page.keyboard.press("/")
    page.keyboard.type("2.UP")
    shown = page.locator(".tree [title]:visible")
    assert [row.get_attribute("title") for row in shown.all()] == [
        "blocks",
        "blocks.2",
        "blocks.2.up",
    ]
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.press("#theme", "Enter")
    assert (
        light != page.evaluate(background) == visit(path, color_scheme="dark").evaluate(background)
    )


def test_a_fault_in_a_decode_step_is_marked_at_its_layer_and_step(bench, visit, tmp_path):
    kind = generation.FAULTS["window-one-too-wide"]
    model = load(generation.ARCHITECTURES[kind.architectures[0]])
    style = generation.faulty_style("window-one-too-wide")
    port = decoders.export(model, style, tmp_path / "port.onnx")
    api.check(model, port, threads=1, decode=6, html=tmp_path / "report.html")
    (grid,) = chart_data(tmp_path / "report.html")[0]["grids"]
    cells = np.array(grid["cells"], float).reshape(kind.step + 1, -1)
    layers = ["layers" in name for name, _ in grid["columns"]]
    assert cells[: kind.step, layers].max() < 1e-4 < cells[kind.step, layers].max()
    assert {cell // len(layers) for cell in grid["faults"]} == {kind.step}
    page = visit(tmp_path / "report.html")
    assert page.input_value("#course select") == f"step {kind.step} (fault)"


def test_a_dump_is_charted_by_step(bench, visit, tmp_path):
    model = engines.llama()
    engine = engines.Engine(model, dtype=torch.float16)
    (tmp_path / "dump").mkdir()
    with engines.sglang_dump(engine, tmp_path / "dump"):
        engine.generate([engines.prompt(19)], 2)
    result = api.check(model, tmp_path / "dump", threads=1, html=tmp_path / "report.html")
    assert result.exit_code == 0, result
    data, points = chart_data(tmp_path / "report.html")
    assert len(data["grids"][0]["rows"]) == result.data["coverage"]["steps"] + 1
    assert max(point["local"] for point in points) < max(point["accumulated"] for point in points)
    assert "within rounding" in visit(tmp_path / "report.html").inner_text("#course .readout")


def test_the_page_of_a_search(bench, visit, tmp_path):
    model, inputs = mlp(width=64), signal(64, 5, 64)
    port = bench.export(model, inputs, dynamic_axes={"x": {0: "batch"}})
    source, given = bench.save(port, inputs)
    options = {"objective": "size", "max_error": 0.02, "threads": 1, "iterations": 1, "warmup": 0}
    files = {name: tmp_path / f"report.{name}" for name in ("html", "markdown", "csv", "junit")}
    result = api.tune(model, source, tmp_path / "out.onnx", given, redact=True, **options, **files)
    for text in [result.text, json.dumps(result.data), *(f.read_text() for f in files.values())]:
        assert not re.search(r"pytest-|out\.onnx|port\.onnx|inputs\.npz", text)
    page = visit(files["html"])
    page.wait_for_selector("#frontier .chart .winner")
    assert f"attempt {result.data['winner']}" in page.inner_text("#frontier .readout")
    assert page.locator("[aria-label=Attempts] tbody tr").count() == len(result.data["attempts"])


def test_a_long_run_makes_a_small_page(driftline, visit, tmp_path):
    names = [f"part_{i}.projection" for i in range(3)]
    runs = two_runs(tmp_path, layers=32, steps=100, names=names, wrong=-3)
    assert driftline("compare", *runs, "--html", tmp_path / "report.html").returncode == 1
    assert (tmp_path / "report.html").stat().st_size < 500_000
    page = visit(tmp_path / "report.html")
    assert re.search(r"layers.31\s*step 98 to 99", page.inner_text("#steps .readout"))
    assert "row 5, channel 9:" in page.inner_text("#maps .readout")


def test_names_stay_text(driftline, visit, tmp_path):
    files = {name: tmp_path / f"report.{name}" for name in ("html", "junit", "markdown")}
    flags = [word for name, path in files.items() for word in (f"--{name}", path)]
    result = driftline("compare", *two_runs(tmp_path, names=[HOSTILE], wrong=1), *flags)
    assert result.returncode == 1
    page = visit(files["html"])
    assert page.locator("img").count() == 0
    for place in ("#fault-1", "#course .readout"):
        assert HOSTILE in page.inner_text(place)
    (case,) = ElementTree.parse(files["junit"]).iter("testcase")
    assert case.get("name") == "fault 1: layers.1." + HOSTILE.replace("\uffff", "\ufffd")
    assert not re.search(r"(?<!\\)[<|]", files["markdown"].read_text())


def test_each_ending_replaces_the_files_of_the_last(driftline, tmp_path):
    first, second = two_runs(tmp_path, wrong=3)
    np.savez(tmp_path / "other.npz", x=np.ones(3), y=np.ones(4))
    files = {name: first / f"report.{name}" for name in ("html", "junit", "markdown")}
    flags = [word for name, path in files.items() for word in (f"--{name}", path)]
    for given, code, label, failures, errors in [
        ([first], 0, "PASS", 0, 0),
        ([], 2, "ERROR", 0, 1),
        ([second], 1, "FAIL", 1, 0),
        ([tmp_path / "other.npz"], 3, "INCONCLUSIVE", 0, 1),
        ([tmp_path / "absent"], 2, "ERROR", 0, 1),
    ]:
        assert driftline("compare", first, *given, *flags).returncode == code
        suite = ElementTree.parse(files["junit"]).find("testsuite")
        counts = [int(suite.get(key)) for key in ("tests", "failures", "errors")]
        found = [len(list(suite.iter(tag))) for tag in ("testcase", "failure", "error")]
        assert counts == found == [1, failures, errors]
        assert files["markdown"].read_text().startswith(f"# driftline compare\n\n{label}: ")
        assert f"<title>{label}" in files["html"].read_text()


@pytest.mark.parametrize("flag", ["--html", "--junit", "--markdown"])
def test_a_report_replaces_no_input_and_no_other_report(driftline, tmp_path, flag):
    first, second = two_runs(tmp_path)
    before = (first / "manifest.json").read_bytes()
    assert driftline("compare", first, second, flag, first / "manifest.json").returncode == 2
    assert (first / "manifest.json").read_bytes() == before
    both = driftline("compare", first, second, flag, tmp_path / "r", "--json", tmp_path / "r")
    assert "a file of its own" in both.stderr
    piped = driftline("compare", first, second, flag, "-")
    assert piped.stderr.startswith("PASS")
    assert piped.stdout.startswith(("<", "#"))


def test_redaction_reaches_every_output(bench, driftline, tmp_path):
    bench.folder = tmp_path / "secret project"
    bench.folder.mkdir()
    files = {name: tmp_path / f"report.{name}" for name in ("html", "junit", "markdown")}
    test = shlex.join([sys.executable, "-c", "print('secret answer'); exit(1)"])
    options = {"test": test, "reproducer": bench.folder / "secret-bug", **files}
    case = faulty_mlp(bench)
    assert "secret" in bench.check(*case, **options).text
    assert "secret" in files["html"].read_text()
    result = bench.check(*case, redact=True, **options)
    assert result.data["faults"][0]["node"] in files["html"].read_text()
    assert chart_data(files["html"])[0]["maps"] == []
    for text in [result.text, json.dumps(result.data), *(f.read_text() for f in files.values())]:
        assert "blocks.1.down" in text
        assert not re.search(r"secret|pytest-|port\.onnx", text)

    (tmp_path / "earlier.json").write_text(json.dumps(result.data))
    port = bench.folder / "port.onnx"
    refused = driftline("check", "net", port, "--again", tmp_path / "earlier.json")
    assert "was redacted" in refused.stderr
    failed = driftline(
        "compare", port, bench.folder / "absent", "--redact", "--html", files["html"]
    )
    assert failed.returncode == 2
    assert "secret" not in failed.stderr + json.dumps(failed.json) + files["html"].read_text()
