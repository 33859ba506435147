"""Measures `rushlight compare` on ONNX Runtime's dumps: honest ones must match, and seeded faults must be named."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from adapters import onnxruntime_adapter as adapter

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
# A fault that moves no element by this much of the largest one is below float32's rounding, and is drawn again.
LEAST_EFFECT = 1e-5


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


class Case:
    """A folder in ONNX's test layout, or a model with its inputs in a .npz file of the same name."""

    def __init__(self, path: Path, program: Path) -> None:
        self.name = path.stem
        self.program = program
        self.path = path / "model.onnx" if path.is_dir() else path
        self.inputs = path / "test_data_set_0" if path.is_dir() else path.with_suffix(".npz")
        self.model = onnx.load(self.path)
        self.outputs = [output.name for output in self.model.graph.output]
        self.names = list(dict.fromkeys(self.outputs + [n for node in self.model.graph.node for n in node.output if n]))

    def feeds(self, session: Any) -> Values:
        if not self.inputs.is_dir():
            return dict(np.load(self.inputs))
        files = [self.inputs / f"input_{index}.pb" for index in range(len(session.get_inputs()))]
        return {
            info.name: adapter.read(file, info.type) for info, file in zip(session.get_inputs(), files, strict=True)
        }

    def run(self, model: onnx.ModelProto, names: list[str]) -> dict[str, tuple[Any, str]]:
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        exposed.graph.output.extend(helper.make_empty_tensor_value_info(n) for n in names if n not in self.outputs)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(exposed.SerializeToString(), options)
        kinds = {info.name: info.type for info in session.get_outputs()}
        results = session.run(names, self.feeds(session))
        return {name: (value, kinds[name]) for name, value in zip(names, results, strict=True)}

    def judge(self, values: dict[str, tuple[Any, str]]) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for index, (name, (value, kind)) in enumerate(values.items()):
                Path(folder, f"{index}.pb").write_bytes(adapter.serialized(value, name, kind))
            command = [self.program, "compare", self.path, "--load-inputs", self.inputs, "--load-outputs", folder]
            start = time.perf_counter()
            done = subprocess.run([*map(str, command), "--json"], capture_output=True, text=True, check=False)
        report = json.loads(done.stdout or '{"verdict": "error", "culprits": [], "values": []}')
        return report | {"seconds": time.perf_counter() - start, "error": done.stderr}


def summary(report: Any) -> str:
    closest = max(report["values"], key=lambda value: value["excess"], default={"excess": 0, "op": ""})
    culprits = "".join(f"; {c['cause']} in {c['op']} {c['node']}: {c['detail']}" for c in report["culprits"][:2])
    facts = f"{len(report['values'])} values, {closest['excess']:.2g} of the bound at {closest['op']}"
    return f"{report['verdict']} ({facts}, {report['seconds']:.1f} s){culprits}{report['error']}"


def check_honest(cases: list[Case]) -> None:
    verdicts: Counter[str] = Counter()
    for case in cases:
        for kind, names in (("all", case.names), ("outputs", list(dict.fromkeys(case.outputs)))):
            try:
                report = case.judge(case.run(case.model, names))
            except Exception as error:
                print(case.name, kind, "ONNX Runtime refuses:", str(error)[:100])
                continue
            verdicts[report["verdict"]] += 1
            print(case.name, kind, summary(report), flush=True)
    print("honest dumps:", dict(verdicts))


def try_fault(case: Case, honest: Values, fault: Fault) -> bool | None:
    """Whether the changed node is ranked first. None if the fault does not apply, or has no effect."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = random.choice(model.graph.node)
    outputs, label = list(node.output), f"{node.op_type} {node.name}"
    if not is_float(honest.get(outputs[0])) or not fault(model, node, honest):
        return None
    del model.graph.value_info[:]
    try:
        values = case.run(model, case.names)
    except Exception:
        return None
    before, after = honest[outputs[0]], values[outputs[0]][0]
    if before.shape == after.shape and not np.abs(after - before).max() > LEAST_EFFECT * np.abs(before).max():
        return None
    report = case.judge(values)
    is_found = bool(report["culprits"]) and report["culprits"][0]["output"] in outputs
    print("found" if is_found else "MISSED", case.name, fault.__name__, label, summary(report), flush=True)
    return is_found


def check_faults(cases: list[Case], count: int) -> None:
    honest: dict[str, Values] = {}
    results: list[bool] = []
    while len(results) < count:
        case = random.choice(cases)
        if case.name not in honest:
            try:
                honest[case.name] = {name: value for name, (value, _) in case.run(case.model, case.names).items()}
            except Exception:
                cases.remove(case)
                continue
        tries = (try_fault(case, honest[case.name], FAULTS[len(results) % len(FAULTS)]) for _ in range(10))
        if (result := next((result for result in tries if result is not None), None)) is not None:
            results.append(result)
    print(f"faults ranked first: {sum(results)} of {len(results)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help=Case.__doc__)
    parser.add_argument("--faults", type=int, default=0, help="seed so many, instead of judging honest dumps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--program", type=Path, default=Path("build/bin/rushlight"))
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    cases = [Case(path, arguments.program) for path in arguments.cases]
    if arguments.faults:
        check_faults(cases, arguments.faults)
    else:
        check_honest(cases)


if __name__ == "__main__":
    main()
