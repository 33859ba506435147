"""Faults to plant in one node of a model, and ways to spoil an output."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Values = dict[str, Any]
# Changes one node of a model, and says whether it could.
Fault = Callable[[onnx.ModelProto, onnx.NodeProto, Values], bool]

SWAPS = {
    **{"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Relu": "Abs", "Sigmoid": "Tanh", "Tanh": "Softsign"},
    **{"Erf": "Tanh", "Softmax": "LogSoftmax", "ReduceMean": "ReduceSum", "GlobalAveragePool": "GlobalMaxPool"},
    **{"Sqrt": "Abs", "Cos": "Sin", "Max": "Min", "LeakyRelu": "Elu"},
}
CHANGES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["alpha", "beta"], lambda value: value * 1.01),
    **dict.fromkeys(["linear_before_reset", "count_include_pad", "align_corners"], lambda value: 1 - value),
    "epsilon": lambda value: max(value, 1e-6) * 100,
    "axis": lambda value: value - 1,
    "pads": lambda pads: [
        pads[0] + 1,
        *pads[1 : len(pads) // 2],
        pads[len(pads) // 2] - 1,
        *pads[len(pads) // 2 + 1 :],
    ],
    "coordinate_transformation_mode": lambda _: "align_corners",
}


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size > 0


def change_attribute(_: onnx.ModelProto, node: onnx.NodeProto, __: Values) -> bool:
    choices = [attribute for attribute in node.attribute if attribute.name in CHANGES]
    for attribute in random.sample(choices, min(len(choices), 1)):
        changed = CHANGES[attribute.name](helper.get_attribute_value(attribute))
        attribute.CopyFrom(helper.make_attribute(attribute.name, changed))
    return bool(choices)


def scale_weight(model: onnx.ModelProto, node: onnx.NodeProto, _: Values) -> bool:
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    choices = [index for index, name in enumerate(node.input) if name in weights]
    for index in random.sample(choices, min(len(choices), 1)):
        scaled = numpy_helper.to_array(weights[node.input[index]]) * np.float32(1.001)
        node.input[index] = "scaled weight"
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(scaled), node.input[index]))
    return bool(choices)


def compute_in_half(model: onnx.ModelProto, node: onnx.NodeProto, values: Values) -> bool:
    """Rounds what the node reads and writes, as a float16 kernel that sums in float32 does."""
    floats = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    if not is_float(values.get(node.output[0])) or not node.input:
        return False

    def rounded(source: str, result: str) -> None:
        half = f"{result} half"
        model.graph.node.append(helper.make_node("Cast", [source], [half], to=TensorProto.FLOAT16))
        # Without a node between them, ONNX Runtime would drop the two casts.
        model.graph.output.append(helper.make_empty_tensor_value_info(half))
        model.graph.node.append(helper.make_node("Cast", [half], [result], to=TensorProto.FLOAT))

    for index, name in enumerate(node.input):
        if name in floats or is_float(values.get(name)):
            node.input[index] = f"rounded {index}"
            rounded(name, node.input[index])
    result, node.output[0] = node.output[0], "unrounded"
    rounded("unrounded", result)
    return True


def swap_operator(_: onnx.ModelProto, node: onnx.NodeProto, __: Values) -> bool:
    can_swap = node.op_type in SWAPS
    node.op_type = SWAPS.get(node.op_type, node.op_type)
    return can_swap


FAULTS: list[Fault] = [change_attribute, scale_weight, compute_in_half, swap_operator]


# Each takes an output, and the same output for other inputs.
SPOILERS: dict[str, Callable[[Any, Any], Any]] = {
    "zeros": lambda value, _: np.zeros_like(value),
    "NaN": lambda value, _: value * np.nan if value.dtype.kind == "f" else None,
    "shuffled": lambda value, _: shuffled(value),
    "another input's": lambda _, other: other,
    "scaled by 1.2": lambda value, _: value * 1.2 if value.dtype.kind == "f" else None,
}


def shuffled(value: Any) -> Any:
    return np.random.default_rng(random.getrandbits(32)).permutation(value.ravel()).reshape(value.shape)
