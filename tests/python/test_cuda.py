"""What only a real GPU can show. The CUDA archive's check runs these."""

import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import rushlight

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

BUSY_CYCLES = 400_000_000  # A fifth of a second.
WEIGHTS = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) / 16
LAYER = "g (float[N,256] x) => (y) { p = MatMul (x, w)  y = Tanh (p) }"


def model_of(source):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {source}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS.numpy(), "w"))
    return model.SerializeToString()


def session_of(source):
    return rushlight.InferenceSession(model_of(source), providers=["CUDAExecutionProvider"])


def check_layer(y, x):
    torch.testing.assert_close(y.cpu().double(), torch.tanh(x.cpu().double() @ WEIGHTS.double()), atol=1e-5, rtol=0)


def test_arrays_and_tensors_come_back_as_they_went_in():
    session = pickle.loads(pickle.dumps(session_of(LAYER)))
    x = torch.randn(8, 256)
    (array,) = session.run(None, {"x": x.numpy()})
    (tensor,) = session.run(None, {"x": x.cuda()})
    assert isinstance(array, np.ndarray) and tensor.is_cuda
    check_layer(torch.from_numpy(array), x)
    check_layer(tensor, x)


def test_a_run_joins_the_callers_stream_without_waiting_for_it():
    session = session_of(LAYER)
    x = torch.randn(8, 256)
    pinned = x.pin_memory()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        late = torch.zeros(8, 256, device="cuda")
        session.run(None, {"x": pinned})  # The first run loads kernels, which waits.
        stream.synchronize()
        source = x.cuda()
        torch.cuda._sleep(BUSY_CYCLES)
        late.copy_(source)
        outputs = session.run(None, {"x": late}) + session.run(None, {"x": pinned})
        pinned.zero_()  # The caller may use its input again at once.
        assert not stream.query()
    stream.synchronize()
    for y in outputs:
        check_layer(y, x)


def test_threads_share_a_session_on_streams_of_their_own():
    session = session_of(LAYER)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [torch.randn(64 + i % 5, 256, device="cuda") for i in range(100)]
            for x, (y,) in [(x, session.run(None, {"x": x})) for x in inputs]:
                check_layer(y, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_session_gives_its_memory_back():
    def use():
        session = session_of(LAYER)
        for rows in (1000, 2000):
            session.run(None, {"x": torch.ones(rows, 256, device="cuda")})

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    use()
    before = reserved()
    for _ in range(3):
        use()
    assert reserved() == before


def test_a_full_device_is_an_error_that_leaves_the_session_working():
    session = session_of("g (float[N,1] x) => (y) { t = Transpose (x)  y = Add (x, t) }")
    with pytest.raises(rushlight.Error, match="out of memory"):
        session.run(None, {"x": torch.ones(1 << 20, 1)})
    assert session.run(None, {"x": torch.ones(3, 1)})[0].sum() == 18


def test_the_callers_own_capture_is_refused():
    session = session_of(LAYER)
    x = torch.ones(8, 256, device="cuda")
    stream = torch.cuda.Stream()
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    handle = ctypes.c_void_p(stream.cuda_stream)
    # Not torch.cuda.graph, which leaves its allocator unusable after a capture that fails.
    assert runtime.cudaStreamBeginCapture(handle, 0) == 0
    with torch.cuda.stream(stream), pytest.raises(rushlight.Error, match="capturing"):
        session.run(None, {"x": x})
    runtime.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
    runtime.cudaGetLastError()
    check_layer(session.run(None, {"x": x})[0], x)


def test_a_host_that_would_force_tf32_is_refused(monkeypatch):
    session = session_of(LAYER)
    x = torch.randn(256, 256)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    check_layer(session.run(None, {"x": x})[0], x)
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        with pytest.raises(rushlight.Error, match="cuBLASLt"):
            session.run(None, {"x": x})
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def test_gradients_flow_on_the_device():
    module = rushlight.Module(model_of(LAYER)).cuda()
    x = torch.randn(8, 256)
    module(x.cuda()).sum().backward()
    weights = WEIGHTS.clone().requires_grad_()
    torch.tanh(x @ weights).sum().backward()
    torch.testing.assert_close(module.w.grad.cpu(), weights.grad, atol=1e-5, rtol=1e-5)
