"""Writes ONNX's test suite into a folder. Its package has the node cases only as code, and the others as files."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


def to_proto(value, info):
    if isinstance(value, onnx.TensorProto):
        return value
    kind = info.type.WhichOneof("value")
    if kind == "tensor_type":
        return numpy_helper.from_array(np.asarray(value), info.name)
    converters = {
        "map_type": numpy_helper.from_dict,
        "optional_type": numpy_helper.from_optional,
        "sequence_type": numpy_helper.from_list,
    }
    return converters[kind](value, info.name)


def write_case(case, folder):
    folder.mkdir(parents=True)
    onnx.save(case.model, folder / "model.onnx")
    # The official runner widens the usual relative tolerance for bfloat16, and so does `rushlight test`.
    limits = {"atol": case.atol} | ({} if case.rtol == 1e-3 else {"rtol": case.rtol})
    (folder / "data.json").write_text(json.dumps(limits))
    graph = case.model.graph
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir()
        for role, values, infos in [("input", inputs, graph.input), ("output", outputs, graph.output)]:
            for index, (value, info) in enumerate(zip(values, infos, strict=True)):
                (data_set / f"{role}_{index}.pb").write_bytes(to_proto(value, info).SerializeToString())


def main():
    root = Path(sys.argv[1])
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(Path(onnx.__file__).parent / "backend/test/data", root)
    warnings.simplefilter("ignore", RuntimeWarning)  # Some cases overflow on purpose.
    for case in collect_testcases():
        write_case(case, root / "node" / case.name)
    (root / "complete").touch()


if __name__ == "__main__":
    main()
