import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.onnx_model import OnnxModel
from playwright.sync_api import sync_playwright
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

import rushlight

ADAPTER = shlex.join([sys.executable, str(Path(__file__).parents[2] / "adapters/onnxruntime_adapter.py")])
IRIS = Path(__file__).parents[2] / "models/iris.onnx"
X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def model(parse):
    return parse("g (float[3,4] x) => (float[3,4] y) { s = Sin (x)  e = Exp (s)  y = Softmax (e) }")


def test_a_dump_or_any_callable_is_a_suspect(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert rushlight.compare(model, {"x": X}, lambda feeds: session.run(None, feeds)).details["values_checked"] == 1
    by_node = rushlight.compare(model, {"x": X}, lambda m, feeds: onnxruntime.InferenceSession(m).run(None, feeds))
    assert by_node and by_node.details["values_checked"] == 3
    assert rushlight.compare(model, {"x": X}, rushlight.Variant(plan="fast"))
    report = rushlight.compare(model, {"x": X}, {"s": np.cos(X)})
    assert not report and [culprit["op"] for culprit in report.culprits] == ["Sin"]


def test_polygraphy_files_are_read(model, program, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    save_json([{"x": X}], str(tmp_path / "in.json"))
    y = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X})[0]
    results = RunResults()
    results.append(("runner", [IterationResult({"s": np.sin(X), "y": y}, 0.1, "runner")]))
    results.save(str(tmp_path / "out.json"))
    assert program("compare", "m.onnx", "--load-inputs", "in.json", "--load-outputs", "out.json").startswith("match: 2")


def test_each_of_polygraphys_runners_is_judged_and_several_iterations_are_refused(model, tmp_path):
    right = {"y": onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]}

    def judge(**runners):
        results = RunResults()
        for name, iterations in runners.items():
            results.add(iterations, runner_name=name)
        results.save(str(tmp_path / "out.json"))
        return rushlight.compare(model, {"x": X}, tmp_path / "out.json")

    assert judge(a=[right], b=[right])
    report = judge(a=[right], b=[{"y": X * np.nan}], c=[{"y": X}])
    assert [(culprit["runner"], culprit["cause"]) for culprit in report.culprits] == [
        ("b", "first NaN"),
        ("c", "wrong result"),
    ]
    with pytest.raises(rushlight.Error, match="has 2 iterations"):
        judge(a=[right, right])


@pytest.mark.parametrize("name", rushlight.runtimes.BY_NAME)
def test_a_named_runtime_is_judged_node_by_node(name, model, program, tmp_path):
    report = rushlight.compare(model, {"x": X}, rushlight.runtimes.BY_NAME[name]())
    assert report and report.details["values_checked"] == 3 and report.resolution["y"] < 1e-4
    onnx.save(model, tmp_path / "m.onnx")
    printed = program("compare", "m.onnx", "--random", "--against-runtime", name, "--python", sys.executable)
    assert printed.startswith(f"match: 3 values checked\nsuspect: {report.details['suspect']}\n")


def test_a_runtime_takes_options_and_gives_maps_and_strings(program):
    arguments = ["compare", IRIS, "--random", "--against-runtime", "onnxruntime", "--python", sys.executable]
    assert "(optimization=none" in program(*arguments, "--runtime-option", "optimization=none")
    assert "has no option 'optimisation'" in program(*arguments, "--runtime-option", "optimisation=none", status=2)


def test_a_missing_runtime_is_named(program, tmp_path):
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$@"\n')
    (tmp_path / "bare").chmod(0o700)
    message = program("compare", IRIS, "--random", "--against-runtime", "tract", "--python", "./bare", status=2)
    assert message.startswith("error: tract is not installed for") and "Traceback" not in message


def test_an_inconclusive_verdict_is_false_and_has_its_own_exit_status(parse, program, tmp_path):
    model = parse("g (float[3,4] x) => (float[3,4] y) { r = RandomNormalLike (x)  y = Add (x, r) }")
    report = rushlight.compare(model, {"x": X}, [X])
    assert (report.verdict, bool(report), report.details["outputs"][0]["dump_next"]) == ("inconclusive", False, ["r"])
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "out.npz", y=X)
    assert program("compare", "m.onnx", "--random", "--load-outputs", "out.npz", status=3).startswith("inconclusive")


def test_the_adapter_checks_onnxruntime_node_by_node(program):
    report = json.loads(program("compare", IRIS, "--random", "--against-command", ADAPTER, "--json"))
    assert report["values_checked"] == sum(len(node.output) for node in onnx.load(IRIS).graph.node)


def test_the_nodes_to_keep_mend_a_converted_model(parse):
    model = parse(
        "g (float[3,4] x) => (float[3,4] y) { s = Mul (x, x)  m = ReduceMean (s)  r = Sqrt (m)  y = Div (x, r) }"
    )
    for node in model.graph.node:
        node.name = node.op_type.lower()
    source, feeds = model.SerializeToString(), {"x": 500 * X}

    def converted(kept):
        half = OnnxModel(onnx.load_from_string(source))
        half.convert_float_to_float16(use_symbolic_shape_infer=False, node_block_list=kept)
        half.remove_cascaded_cast_nodes()  # It casts to float16 and back between two blocked nodes.
        return half.model

    report = rushlight.compare(source, feeds, rushlight.Variant(model=converted([])))
    assert [(culprit["node"], culprit["cause"]) for culprit in report.culprits] == [("mul", "overflow")]
    mended = rushlight.InferenceSession(converted(report.details["keep_float32"])).run(None, feeds)[0]
    np.testing.assert_allclose(mended, X / np.sqrt((X**2).mean()), rtol=2e-3)


def test_the_page_sorts_and_keeps_names_as_text(model, tmp_path):
    name = '</script><img src=x onerror="document.title=1"><!--'
    model.graph.node[1].name = name
    e = 1.01 * np.exp(np.sin(X))
    report = rushlight.compare(
        model, {"x": X}, {"s": np.sin(X), "e": e, "y": np.exp(e) / np.exp(e).sum(1, keepdims=True)}
    )
    (tmp_path / "report.html").write_text(report.to_html())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.inner_text("h1") == "mismatch"
        assert page.inner_text("article h3") == f"wrong result in Exp {name}"
        assert [page.locator(part).count() for part in ("img", "#chart circle", "article rect")] == [0, 6, 9]
        assert "resolution" in page.inner_text("#outputs") and "opset" in page.inner_text("article")
        page.get_by_role("button", name="of bound").click()
        assert page.locator("td.name").first.inner_text() == "e"
        assert (errors, len(requests)) == ([], 1)
