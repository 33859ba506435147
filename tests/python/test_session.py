import os
import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import rushlight

ROOT = Path(__file__).parents[2]
IRIS = ROOT / "models/iris.onnx"
FLOWERS = np.array([[5.1, 3.5, 1.4, 0.2], [6.3, 3.3, 6.0, 2.5]], np.float32)


@pytest.mark.parametrize("form", [str, Path.read_bytes])
def test_a_script_for_onnxruntime_sees_the_same(form):
    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(form(IRIS), sess_options=options, providers=["CPUExecutionProvider"])
        meta = session.get_modelmeta()
        facts = [(arg.name, arg.type, arg.shape) for arg in session.get_inputs() + session.get_outputs()]
        facts += [meta.producer_name, meta.graph_name, meta.custom_metadata_map, session.get_providers()]
        return facts, session.run([arg.name for arg in session.get_outputs()][::-1], {"flowers": FLOWERS.tolist()})

    (facts, results), (their_facts, theirs) = script(rushlight), script(onnxruntime)
    assert facts == their_facts
    np.testing.assert_allclose(results[0], theirs[0], atol=1e-6)
    np.testing.assert_array_equal(results[1], theirs[1], strict=True)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn, ml_dtypes.int4, np.int16, ">f8"]
)
def test_every_dtype_and_layout_goes_in_and_out(parse, dtype):
    x = np.array([[-2, 1, 3], [0, -1, 4]]).astype(dtype).T
    session = rushlight.InferenceSession(parse("g (x) => (y, z) { y = Cast <to = 1> (x)  z = Identity (x) }", 23))
    y, z = session.run(None, {"x": x})
    assert y.tolist() == [[-2, 0], [1, -1], [3, 4]]
    assert z.dtype == x.dtype.newbyteorder("=") and z.tobytes() == x.astype(z.dtype).tobytes()
    assert not np.shares_memory(x, z)


def test_strings_lists_and_dicts(parse):
    model = parse(
        "g (string[N] s, seq(float) q, map(string, float) m) => (a, b, m)"
        "{ a = StringConcat (s, s)  b = SequenceErase (q) }"
    )
    feeds = {"s": np.array(["é", ""]), "q": [np.ones(2, np.float32), np.ones(1, np.float32)], "m": {"k": 0.5}}
    a, b, m = rushlight.InferenceSession(model).run(None, feeds)
    assert (a.tolist(), [item.tolist() for item in b], m) == (["éé", ""], [[1, 1]], {"k": 0.5})


def test_torch_in_gives_torch_out(parse):
    session = rushlight.InferenceSession(parse("g (float[N] x) => (y) { y = Neg (x) }"))
    assert session.run(None, {"x": torch.ones(2)})[0].equal(-torch.ones(2))


def test_mistakes_are_errors_that_say_why():
    session = rushlight.InferenceSession(onnx.load(IRIS))
    with pytest.raises(rushlight.Error, match="no input 'flower'; it takes 'flowers'"):
        session.run(None, {"flower": FLOWERS})
    with pytest.raises(rushlight.Error, match="but got double"):
        session.run(None, {"flowers": FLOWERS.astype(float)})
    with pytest.raises(rushlight.Error, match="no output 'z'"):
        session.run(["z"], {"flowers": FLOWERS})
    with pytest.raises(rushlight.Error, match="none of the providers"):
        rushlight.InferenceSession(IRIS, providers=["OtherExecutionProvider"])


def test_another_thread_runs_meanwhile_and_can_terminate(parse):
    endless = parse('g (float x) => (y) { y = Loop ("", "", x) <body = b (i, c, v) => (c, w) { w = Neg (v) }> }')
    options = rushlight.RunOptions()
    threading.Timer(0.1, lambda: setattr(options, "terminate", True)).start()
    with pytest.raises(rushlight.Error, match="cancelled"):
        rushlight.InferenceSession(endless).run(None, {"x": 1}, options)


def test_a_python_function_is_an_operator(parse):
    @rushlight.register_op("my:Shift")
    def shift(x, by):
        if by < 0:
            raise ValueError("a negative shift")
        x += by
        return x, x.sum()

    model = "g (float[2] x) => (y, z) {{ y, z = my.Shift <by = {}> (x) }}"
    x = np.ones(2, np.float32)
    y, z = rushlight.InferenceSession(parse(model.format(2))).run(None, {"x": x})
    assert (x.tolist(), y.tolist(), z) == ([1, 1], [3, 3], 6)
    with pytest.raises(rushlight.Error, match=r"\(Shift\).*a negative shift"):
        rushlight.InferenceSession(parse(model.format(-1))).run(None, {"x": x})


def test_a_pickle_holds_the_whole_model(parse, tmp_path):
    path = tmp_path / "model.onnx"
    model = parse("g (float[2] x) => (y) { y = Add (x, w) }", w=np.ones(2, np.float32))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    session = rushlight.InferenceSession(path)
    content = pickle.dumps(session)
    path.write_bytes(IRIS.read_bytes())
    assert pickle.loads(content).run(None, {"x": [1, 2]})[0].tolist() == [2, 3]
    with pytest.raises(rushlight.Error, match="has changed"):
        pickle.dumps(session)


@pytest.mark.parametrize("order", ["rushlight, onnx, onnxruntime, torch", "onnx, onnxruntime, torch, rushlight"])
def test_it_imports_in_any_order(order):
    script = f"import {order}; m = onnx.load('{IRIS}'); onnx.checker.check_model(m); rushlight.InferenceSession(m)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_sweep_runs_on_two_ray_workers(parse, tmp_path):
    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    onnx.save(
        parse("g (float[N,4] x) => (float[N,3] y) { p = MatMul (x, w)  y = Tanh (p) }", w=weights), tmp_path / "m.onnx"
    )
    x = np.random.default_rng(1).normal(size=(200, 4)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x)
    start = "import ray, runpy; "
    start += "ray.init(address='local', num_cpus=2, include_dashboard=False, _node_ip_address='127.0.0.1'); "
    script = start + f"runpy.run_path('{ROOT / 'examples/ray_sweep.py'}', run_name='__main__')"
    command = [sys.executable, "-c", script, "m.onnx", "data.npz", "out.npz"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert "4 of 4 batches match" in done.stdout, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], np.tanh(x @ weights), atol=1e-6)


def growing_session():
    source = "g (float[2,T] past, float[2,1] x) => (float[2,U] present) { present = Concat <axis = 1> (past, x) }"
    return rushlight.InferenceSession(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {source}'))


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_a_cache_that_is_given_away_grows_in_place(kind):
    session = growing_session()
    whole = np.random.default_rng(0).random((2, 10), np.float32)
    caches = [kind(whole[:, :1].copy())]
    for i in range(1, 10):
        caches += session.run(None, {"past": caches[-1], "x": kind(whole[:, i, None])}, give_away=["past"])
    assert np.shares_memory(np.asarray(caches[1]), np.asarray(caches[-1]))
    for cache in caches:
        np.testing.assert_array_equal(cache, whole[:, : cache.shape[1]])


def test_an_output_goes_into_the_callers_array():
    session = growing_session()
    feeds = {"past": np.ones((2, 1), np.float32), "x": np.full((2, 1), 2, np.float32)}
    destination = np.zeros((2, 2), np.float32)
    assert session.run(None, feeds, into={"present": destination})[0] is destination
    np.testing.assert_array_equal(destination, [[1, 2], [1, 2]])
    for unusable in (destination.T, np.broadcast_to(destination, (2, 2)), [[0, 0], [0, 0]]):
        with pytest.raises(rushlight.Error, match="destination of 'present'"):
            session.run(None, feeds, into={"present": unusable})


def test_a_result_keeps_the_memory_that_was_given_away():
    source = '<ir_version: 10, opset_import: ["" : 21]> g (float[N] x) => (float[N] y) { y = Identity (x) }'
    session = rushlight.InferenceSession(onnx.parser.parse_model(source))
    x = np.ones(5, np.float32)
    alive = weakref.ref(x)
    (y,) = session.run(None, {"x": x}, give_away=["x"])
    del x
    assert np.shares_memory(y, alive())
    del y
    assert alive() is None
    frozen = np.frombuffer(bytes(8), np.float32)
    assert not np.shares_memory(session.run(None, {"x": frozen}, give_away=["x"])[0], frozen)
