import copy
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from torch import nn

import rushlight


def passes_gradcheck(module, *inputs):
    module = copy.deepcopy(module).double()
    learnt = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}

    def call(*values):
        return torch.func.functional_call(module, dict(zip(learnt, values, strict=False)), values[len(learnt) :])

    wide = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    return torch.autograd.gradcheck(call, (*learnt.values(), *wide))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2))
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.head = nn.Linear(8, 4)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        tokens = self.norm(self.image(x).flatten(2).permute(2, 0, 1))
        return self.head(self.attention(tokens, tokens, tokens)[0].mean(0))


def test_fine_tuning_follows_the_source_network_and_is_saved(tmp_path):
    torch.manual_seed(0)
    source, x, target = Network().eval(), torch.randn(2, 3, 6, 6), torch.randn(2, 4)
    torch.onnx.export(source, (x,), tmp_path / "a.onnx", input_names=["x"], dynamo=False, do_constant_folding=False)
    module = rushlight.Module(tmp_path / "a.onnx")
    for network in (source, module):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x), target).backward()
            optimizer.step()
    for name, parameter in source.named_parameters():
        torch.testing.assert_close(module.get_parameter(name), parameter)
    module.save(tmp_path / "b.onnx")
    saved = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(saved, source(x).detach(), atol=1e-5)


def test_gradients_flow_through_if_loop_and_scan(parse, tmp_path):
    model = parse(
        """g (float[3,2] x, bool c) => (float[3,2] y) <int64 n = {2}> {
          a = If (c) <then_branch = t () => (float[3,2] r) <float[2] k = {1, 2}> { r = Mul (x, k) },
                      else_branch = e () => (float[3,2] r) <float[2] k = {3, 4}> { r = Div (x, k) }>
          b = Loop (n, "", a) <body = l (int64 i, bool on, float[3,2] s) => (on, float[3,2] u)
            { p = MatMul (s, w)  u = Tanh (p) }>
          last, y = Scan (start, b) <num_scan_inputs = 1, body = s (float[2] h, float[2] v) => (float[2] j, float[2] o)
            { j = Mul (h, v)  o = Sin (j) }>
        }""",
        w=np.array([[0.5, -1], [0.3, 0.8]], np.float32),
        start=np.array([1, 2], np.float32),
    )
    module, x = rushlight.Module(model), torch.randn(3, 2)
    assert len(list(module.parameters())) == 4
    assert passes_gradcheck(module, x, torch.tensor(True)) and passes_gradcheck(module, x, torch.tensor(False))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(0.5)
    module.save(tmp_path / "m.onnx")
    torch.testing.assert_close(rushlight.Module(tmp_path / "m.onnx")(x, c=False), module(x, c=False))


def official_cases():
    """For each operator with floats in and out, the last of the standard's small test cases."""
    cases = {}
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        all_cases = collect_testcases()
    for case in sorted(all_cases, key=lambda case: case.name):
        graph, inputs = case.model.graph, case.data_sets[0][0]
        types = [info.type.tensor_type.elem_type for info in [*graph.input, graph.output[0]]]
        if len(graph.node) != 1 or not inputs or not (types[0] == types[-1] == 1 and set(types) <= {1, 6, 7, 9}):
            continue
        inputs = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs]
        if sum(x.nbytes for x in inputs) < 2000 and all(x.size for x in inputs) and "empty" not in case.name:
            cases[graph.node[0].op_type] = case.model, inputs
    # These draw numbers, round to float, read their first input as a setting, or are not meant to be differentiated.
    cases.pop("LinearAttention")
    for op in ["Dropout", "Range", "Adagrad", "Adam", "Momentum", "Binarizer", "OneHot", "Unique", "Cast", "CastLike"]:
        cases.pop(op, None)
    return [pytest.param(*case, id=op) for op, case in cases.items()]


@pytest.mark.parametrize(("model", "inputs"), official_cases())
def test_an_operator_has_the_gradient_of_its_values(model, inputs):
    first, *rest = map(torch.tensor, inputs)
    module = rushlight.Module(model)
    x = (0.1 + 0.8 * torch.rand(first.shape, generator=torch.manual_seed(0), dtype=torch.float64)).requires_grad_()

    def call(x):
        outputs = module(x + 1 if model.graph.node[0].op_type == "Acosh" else x, *rest)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    assert torch.autograd.gradcheck(call, x, fast_mode=True)
