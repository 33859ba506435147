"""Measures both kinds of error of `compare`: alarms about honest runs, and faults that match or are not named."""

import argparse
import json
import multiprocessing
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rushlight
from bench.faults import FAULTS, SPOILERS, Fault, Values, is_float, shuffled

# A row of the table, and the column that one result counts in.
Result = tuple[str, str]

# A fault that moves no element by this much of the largest one is below float32's rounding, and is drawn again.
LEAST_EFFECT = 1e-5
# Shuffling equal numbers, or zeroing zeros, spoils nothing.
LEAST_SPOILING = 1e-3
MOST_SECONDS = 600


class Case:
    """A folder in ONNX's test layout. Its recorded outputs say whether a run is honest, without asking rushlight."""

    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.model = onnx.load(folder / "model.onnx")
        self.data = folder / "test_data_set_0"
        self.limits = json.loads((folder / "data.json").read_text())
        weights = {tensor.name for tensor in self.model.graph.initializer}
        inputs = [info.name for info in self.model.graph.input if info.name not in weights]
        self.feeds = {name: self.read(f"input_{index}") for index, name in enumerate(inputs)}
        self.outputs = [info.name for info in self.model.graph.output]
        operators = " ".join(node.op_type for node in self.model.graph.node)
        has_halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in self.model.graph.initializer)
        is_quantized = any(word in operators for word in ("Quantize", "QLinear", "NBits"))
        self.kind = "quantized or float16" if has_halves or is_quantized else "float32"

    def read(self, stem: str) -> Any:
        return numpy_helper.to_array(onnx.load_tensor(self.data / f"{stem}.pb")).copy()

    def is_honest(self, outputs: list[Any]) -> bool:
        for index, (info, value) in enumerate(zip(self.model.graph.output, outputs, strict=False)):
            if not info.type.HasField("tensor_type"):
                continue
            recorded = self.read(f"output_{index}")
            if not isinstance(value, np.ndarray) or (value.shape, value.dtype) != (recorded.shape, recorded.dtype):
                return False
            if not (
                np.allclose(value, recorded, equal_nan=True, **self.limits)
                if value.dtype.kind == "f"
                else (value == recorded).all()
            ):
                return False
        return len(outputs) == len(self.outputs)

    def judge(self, suspect: Any, label: str, allow: str | None = None) -> rushlight.Report:
        start = time.perf_counter()
        report = rushlight.compare(self.model, self.feeds, suspect, allow=allow)
        coarsest = max(report.resolution.values())
        blame = "".join(f"; {c['cause']} in {c['op']} {c['node']}: {c['detail']}" for c in report.culprits[:1])
        facts = f"resolution {coarsest:.2g}, {time.perf_counter() - start:.1f} s"
        print(f"{self.name}, {label}: {report.verdict} ({facts}){blame}", *report.details["failures"][:1], flush=True)
        return report


def try_to_run(runtime: rushlight.runtimes.Runtime, model: onnx.ModelProto, feeds: Values) -> list[Any] | None:
    try:
        return runtime(model.SerializeToString(), feeds)
    except Exception:
        return None


def check_runs(case: Case, name: str) -> Iterator[Result]:
    """One runtime as it is, and then with one output spoiled in each way."""
    runtime = rushlight.runtimes.BY_NAME[name]()
    if (outputs := try_to_run(runtime, case.model, case.feeds)) is None:
        return
    if not case.is_honest(outputs):
        yield f"{name}, away from the recorded outputs", case.judge(outputs, f"{name}, away from the record").verdict
        return
    for mode, suspect in (("outputs alone", outputs), ("node by node", runtime)):
        yield f"{name}, honest, {case.kind}", case.judge(suspect, f"{name}, honest, {mode}").verdict
    other_feeds = {key: shuffled(value) if value.ndim > 1 else value for key, value in case.feeds.items()}
    others = try_to_run(runtime, case.model, other_feeds) or outputs
    numeric = [i for i, value in enumerate(outputs) if isinstance(value, np.ndarray) and value.dtype.kind in "fiu"]
    for way, spoil in SPOILERS.items() if numeric else ():
        index = random.choice(numeric)
        right, wrong = outputs[index], spoil(outputs[index], others[index])
        if wrong is None or (wrong.shape == right.shape and np.allclose(wrong, right, LEAST_SPOILING, 0, True)):
            continue
        spoiled = [*outputs[:index], np.asarray(wrong), *outputs[index + 1 :]]
        yield f"an output is {way}", case.judge(spoiled, f"{name}, output {index} is {way}").verdict


def check_bfloat16(case: Case, _: str) -> Iterator[Result]:
    outputs = try_to_run(rushlight.runtimes.openvino(), case.model, case.feeds)
    if case.kind != "float32" or outputs is None or not case.is_honest(outputs):
        return
    runtime = rushlight.runtimes.openvino(precision="bf16")
    if (outputs := try_to_run(runtime, case.model, case.feeds)) is None:
        return
    for mode, suspect in (("outputs alone", outputs), ("node by node", runtime)):
        report = case.judge(suspect, f"bfloat16, {mode}")
        is_named = {culprit["cause"] for culprit in report.culprits} == {"lower precision"}
        yield f"openvino in bfloat16, {mode}", "lower precision" if is_named else report.verdict
        yield (
            f"openvino in bfloat16, {mode}, allowed",
            case.judge(suspect, f"bfloat16, {mode}, allowed", "bf16").verdict,
        )


def all_values(case: Case, model: onnx.ModelProto) -> Values | None:
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    known = {info.name for info in exposed.graph.output}
    inner = [name for node in case.model.graph.node for name in node.output if name and name not in known]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, inner))
    values = try_to_run(rushlight.runtimes.onnxruntime(), exposed, case.feeds)
    return dict(zip([info.name for info in exposed.graph.output], values, strict=True)) if values else None


def try_fault(case: Case, honest: Values, fault: Fault) -> bool | None:
    """Whether the changed node is ranked first. None if the fault does not apply, or has no effect."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = random.choice(model.graph.node)
    outputs, label = list(node.output), f"{fault.__name__} in {node.op_type} {node.name or node.output[0]}"
    if not is_float(honest.get(outputs[0])) or not fault(model, node, honest):
        return None
    del model.graph.value_info[:]
    if (values := all_values(case, model)) is None:
        return None
    before, after = honest[outputs[0]], values[outputs[0]]
    if before.shape == after.shape and not np.abs(after - before).max() > LEAST_EFFECT * np.abs(before).max():
        return None
    report = case.judge(values, label)
    is_found = bool(report.culprits) and report.culprits[0]["output"] in outputs
    if not is_found:
        print("  that is not the node")
    return is_found


def check_faults(case: Case, _: str) -> Iterator[Result]:
    """One fault of each kind that ten tries find a place for."""
    honest = all_values(case, case.model)
    for fault in FAULTS if honest else ():
        tries = (try_fault(case, honest or {}, fault) for _ in range(10))
        if (is_found := next((result for result in tries if result is not None), None)) is not None:
            yield "seeded faults", "ranked first" if is_found else "not first"


def collect(check: Callable[[Case, str], Iterator[Result]], folder: Path, name: str, seed: int, results: Any) -> None:
    random.seed(f"{seed} {folder.name} {name}")
    for result in check(Case(folder), name):
        results.put(result)


def main() -> None:
    checks = dict.fromkeys(rushlight.runtimes.BY_NAME, check_runs) | {
        "bfloat16": check_bfloat16,
        "faults": check_faults,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="folders in ONNX's test layout, or folders of them")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    table: defaultdict[str, Counter[str]] = defaultdict(Counter)
    # A runtime may crash or hang on a model, so each pair has a process of its own.
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for model in sorted(model for root in arguments.cases for model in root.rglob("model.onnx")):
        for name in arguments.only:
            process = context.Process(target=collect, args=(checks[name], model.parent, name, arguments.seed, results))
            process.start()
            process.join(MOST_SECONDS)
            if process.exitcode != 0:
                process.kill()
                print(f"{model.parent.name}, {name}: the process failed or hung", flush=True)
                table[f"{name}, unfinished"]["cases"] += 1
            while not results.empty():
                row, column = results.get()
                table[row][column] += 1
    for row, counts in sorted(table.items()):
        print(f"| {row} | {', '.join(f'{count} {column}' for column, count in counts.most_common())} |")


if __name__ == "__main__":
    main()
