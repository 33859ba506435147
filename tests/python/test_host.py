"""rushlight as a guest in a Python process."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import rushlight

ENDLESS = """g (float[4] x) => (y) { y = Loop ("", "", x) <body = b (int64 i, bool c, float[4] s) => (c, t) {
  t = Tanh (s) }> }"""


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_signal_handler_runs_during_a_run_and_may_end_it(parse, level):
    options = rushlight.SessionOptions(graph_optimization_level=rushlight.GraphOptimizationLevel[level])
    session = rushlight.InferenceSession(parse(ENDLESS), options)
    calls = []

    def handle(*_):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": np.ones(4, np.float32)})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_threads_rest_between_requests(parse):
    model = parse("g (float[128,512] x) => (y) { y = MatMul (x, w) }", w=np.ones((512, 512), np.float32))
    session = rushlight.InferenceSession(model, rushlight.SessionOptions(intra_op_num_threads=2))
    session.run(None, {"x": np.ones((128, 512), np.float32)})
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@pytest.mark.parametrize("setting", ["OMP_THREAD_LIMIT=1", "OMP_MAX_ACTIVE_LEVELS=0", "OMP_DYNAMIC=true"])
def test_all_work_is_done_whatever_openmp_grants(parse, tmp_path, setting):
    source = """g (float[12,128,64] x) => (y, z) { t = Transpose <perm = [0,2,1]> (x)  y = MatMul (x, t)
      z = Conv <group = 2> (x, w) }"""
    x = np.random.default_rng(0).integers(-4, 4, (12, 128, 64)).astype(np.float32)
    onnx.save(parse(source, w=np.ones((2, 64, 1), np.float32)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    code = """import numpy, rushlight
session = rushlight.InferenceSession("m.onnx", rushlight.SessionOptions(intra_op_num_threads=8))
numpy.savez("out.npz", *session.run(None, {"x": numpy.load("x.npy")}))"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | dict([setting.split("=")]), check=True)
    y, z = np.load(tmp_path / "out.npz").values()
    np.testing.assert_array_equal(y, x @ x.transpose(0, 2, 1))
    np.testing.assert_array_equal(z, x.reshape(12, 2, 64, 64).sum(2))
