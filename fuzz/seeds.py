"""Writes small value files of each format into a folder, for the fuzzer of the readers to start from."""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def npy(array: Any, version: int = 1) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, array, (version, 0))
    return file.getvalue()


def npz(save: Any, array: Any) -> bytes:
    file = io.BytesIO()
    save(file, x=array, y=np.array(["a", "é"]))
    return file.getvalue()


def seeds() -> list[bytes]:
    numbers = np.arange(6).reshape(2, 3)
    arrays = [numbers.astype(dtype) for dtype in ("<f4", ">f8", "?", "u2", ">c8", "U2", ">U1", "S3", "f2")]
    arrays += [np.asfortranarray(numbers), numbers[:0], np.array(1.5)]
    words: Any = [b"a", b"b"]
    messages: list[Any] = [
        helper.make_tensor("x", dtype, [2], words if dtype == TensorProto.STRING else [1, 0])
        for dtype in helper.get_all_tensor_dtypes()
    ]
    messages += [
        numpy_helper.from_array(numbers, "x"),
        numpy_helper.from_list([numbers, numbers], "x"),
        numpy_helper.from_dict({1: np.float32(1), 2: np.float32(2)}, "x"),
        numpy_helper.from_list([{1: np.float32(1)}], "x"),
        numpy_helper.from_optional([numbers], "x"),
    ]
    encoded = {"array": base64.b64encode(npy(numbers)).decode()}
    result = {"outputs": {"x": {"values": encoded}}, "polygraphy_class": "IterationResult"}
    literals = [[[1, 2.5], [3, "nan"]], {"1": 2}, ["a", "é"], None, [{"x": encoded}], {"lst": [["runner", [result]]]}]
    return [
        *(npy(array, 1 + i % 3) for i, array in enumerate(arrays)),
        *(npz(save, numbers) for save in (np.savez, np.savez_compressed)),
        *(message.SerializeToString() for message in messages),
        *(json.dumps(literal).encode() for literal in literals),
        "\ufeffone\r\ntwo\n".encode(),
    ]


if __name__ == "__main__":
    for index, seed in enumerate(seeds()):
        (Path(sys.argv[1]) / str(index)).write_bytes(seed)
