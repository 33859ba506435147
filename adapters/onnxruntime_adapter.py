#!/usr/bin/env python3
"""Runs a model in ONNX Runtime for `rushlight compare --against-command`. It needs onnx and onnxruntime."""

import argparse
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import numpy_helper

LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def read(path: Path, kind: str) -> Any:
    """`kind` is ONNX Runtime's spelling of a type, such as "seq(tensor(float))"."""
    content = path.read_bytes()
    if kind.startswith("seq"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
    if kind.startswith("map"):
        return numpy_helper.to_dict(onnx.MapProto.FromString(content))
    if kind.startswith("optional"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
    return numpy_helper.to_array(onnx.TensorProto.FromString(content))


def map_proto(entries: dict[Any, float], name: str = "") -> onnx.MapProto:
    """Only ZipMap makes maps, and its values are floats."""
    values = numpy_helper.from_list([np.array(item, np.float32) for item in entries.values()])
    if all(isinstance(key, int) for key in entries):
        return onnx.MapProto(name=name, key_type=onnx.TensorProto.INT64, keys=entries, values=values)
    keys = [key.encode() for key in entries]
    return onnx.MapProto(name=name, key_type=onnx.TensorProto.STRING, string_keys=keys, values=values)


def message_of(value: Any, name: str, kind: str) -> Any:
    if kind.startswith("optional"):
        return numpy_helper.from_optional(value, name)
    if kind.startswith("seq(map"):
        maps = [map_proto(entries) for entries in value]
        return onnx.SequenceProto(name=name, elem_type=onnx.SequenceProto.MAP, map_values=maps)
    if kind.startswith("seq"):
        return numpy_helper.from_list(value, name)
    if kind.startswith("map"):
        return map_proto(value, name)
    return numpy_helper.from_array(value, name)


def serialized(value: Any, name: str, kind: str) -> bytes:
    return bytes(message_of(value, name, kind).SerializeToString())


def input_name(path: Path, names: list[str]) -> str:
    """A tensor has its name in field 8, and the other kinds in field 1."""
    for message in (onnx.TensorProto, onnx.SequenceProto, onnx.MapProto, onnx.OptionalProto):
        try:
            if (name := message.FromString(path.read_bytes()).name) in names:
                return str(name)
        except DecodeError:
            continue
    raise SystemExit(f"ONNX Runtime takes no input like {path.name}; it takes {names}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimization", choices=LEVELS, default="all")
    parser.add_argument("--provider", default="CPUExecutionProvider")
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = LEVELS[arguments.optimization]
    options.log_severity_level = 3
    if importlib.util.find_spec("onnxruntime_extensions") and uses_extensions(arguments.model):
        options.register_custom_ops_library(importlib.import_module("onnxruntime_extensions").get_library_path())
    session = onnxruntime.InferenceSession(arguments.model, options, providers=[arguments.provider])
    kinds = {info.name: info.type for info in session.get_inputs() + session.get_overridable_initializers()}
    names = {path: input_name(path, list(kinds)) for path in arguments.inputs.glob("input_*.pb")}
    results = session.run(None, {name: read(path, kinds[name]) for path, name in names.items()})
    for index, (info, value) in enumerate(zip(session.get_outputs(), results, strict=True)):
        (arguments.outputs / f"output_{index}.pb").write_bytes(serialized(value, info.name, info.type))


def uses_extensions(model: Path) -> bool:
    domains = {opset.domain for opset in onnx.load(model, load_external_data=False).opset_import}
    return bool(domains & {"ai.onnx.contrib", "com.microsoft.extensions"})


if __name__ == "__main__":
    main()
