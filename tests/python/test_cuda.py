"""What only a real GPU can show. The CUDA archive's check runs these."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import rushlight

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

RUNS_TO_REPLAY = 4
BUSY_CYCLES = 400_000_000  # A fifth of a second.
WEIGHTS = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) / 16
LAYER = "g (float[N,256] x) => (y) { p = MatMul (x, w)  y = Tanh (p) }"


def model_of(source):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {source}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS.numpy(), "w"))
    return model.SerializeToString()


def session_of(source, graphs=False):
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": graphs})]
    return rushlight.InferenceSession(model_of(source), providers=providers)


def check_layer(y, x):
    torch.testing.assert_close(y.cpu().double(), torch.tanh(x.cpu().double() @ WEIGHTS.double()), atol=1e-5, rtol=0)


def launches_a_graph(session, feeds):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        session.run(None, feeds)
    return any("GraphLaunch" in event.name for event in profile.events())


@pytest.mark.parametrize("graphs", [False, True])
def test_arrays_and_tensors_come_back_as_they_went_in(graphs):
    session = pickle.loads(pickle.dumps(session_of(LAYER, graphs)))
    for _ in range(RUNS_TO_REPLAY):
        x = torch.randn(8, 256)
        (array,) = session.run(None, {"x": x.numpy()})
        (tensor,) = session.run(None, {"x": x.cuda()})
        assert isinstance(array, np.ndarray) and tensor.is_cuda
        check_layer(torch.from_numpy(array), x)
        check_layer(tensor, x)
    assert launches_a_graph(session, {"x": x}) == graphs


@pytest.mark.parametrize("graphs", [False, True])
def test_a_run_joins_the_callers_stream_without_waiting_for_it(graphs):
    session = session_of(LAYER, graphs)
    x = torch.randn(8, 256)
    pinned = x.pin_memory()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        late = torch.zeros(8, 256, device="cuda")
        for _ in range(RUNS_TO_REPLAY):
            session.run(None, {"x": pinned})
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


@pytest.mark.parametrize("graphs", [False, True])
def test_threads_share_a_session_on_streams_of_their_own(graphs):
    session = session_of(LAYER, graphs)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [torch.randn(64 + i % 5, 256, device="cuda") for i in range(100)]
            for x, (y,) in [(x, session.run(None, {"x": x})) for x in inputs]:
                check_layer(y, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_session_gives_its_memory_back():
    def use():
        session = session_of(LAYER, graphs=True)
        for rows in (1000, 2000) * RUNS_TO_REPLAY:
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


def test_a_capture_that_fails_leaves_the_process_working():
    session = session_of("g (float[N] x) => (y) { y = NonZero (x) }", graphs=True)
    for _ in range(2 * RUNS_TO_REPLAY):
        x = torch.randn(100, device="cuda").relu()
        assert torch.equal(session.run(None, {"x": x})[0], x.nonzero().T)
    torch.cuda.empty_cache()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_callers_own_capture_is_refused():
    session = session_of(LAYER)
    x = torch.ones(8, 256, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(rushlight.Error, match="capturing a CUDA graph"):
        session.run(None, {"x": x})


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
