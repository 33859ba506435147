"""Formats whose every bit is specified, beside onnx.reference and ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import pytest
from draws import Case, make_model

import rushlight

# The table in the operator's documentation has the name, the elements and the bytes of each format's block.
GGUF_ROWS = [line.split("|") for line in onnx.defs.get_schema("DequantizePacked").doc.splitlines() if "| gguf:" in line]
FLOAT6 = [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]


def run(case):
    model, feeds = make_model(case, constant_parameters=False)
    return rushlight.InferenceSession(model).run(None, feeds)[0]


def test_the_table_of_gguf_formats_is_found():
    assert len(GGUF_ROWS) == 27


@pytest.mark.parametrize("row", GGUF_ROWS, ids=lambda row: row[1].strip())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random scales overflow.
def test_random_gguf_blocks_are_decoded_bit_for_bit(row):
    name, elements, size, blocks = row[1].strip(), int(row[3]), int(row[4]), 300
    data = np.random.default_rng(0).integers(256, size=(blocks, size), dtype=np.uint8)
    data[:256, 0] = np.arange(256)  # Every exponent of the formats that start with one.
    data[-1] = 0
    case = Case("DequantizePacked", 29, [data.ravel()], {"format": name, "shape": [blocks // 2, 2 * elements]})
    model, feeds = make_model(case, constant_parameters=False)
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    y = run(case)
    np.testing.assert_array_equal(y, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(y) & ~np.isnan(y), np.signbit(expected) & ~np.isnan(y))


@pytest.mark.parametrize("dtype", FLOAT6)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_float16_rounds_to_float6_and_back(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    narrow = run(Case("Cast", 28, [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}))
    assert narrow.dtype == dtype
    assert narrow.tobytes() == x.astype(dtype).tobytes()
    assert run(Case("Cast", 28, [narrow], {"to": 1})).tobytes() == narrow.astype(np.float32).tobytes()


@pytest.mark.parametrize("dtype", FLOAT6)
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 63])
def test_float6_is_read_in_both_encodings_and_written_packed(dtype, count, tmp_path, program):
    x = np.arange(64, dtype=np.uint8)[::-1][:count].view(dtype)
    packed = onnx.numpy_helper.from_array(x, "x")
    listed = onnx.TensorProto(name="x", dims=[count], data_type=packed.data_type, int32_data=x.view(np.uint8).tolist())
    onnx.save(make_model(Case("Cast", 28, [x], {"to": packed.data_type}), False)[0], tmp_path / "model.onnx")
    for tensor in (packed, listed):
        onnx.save_tensor(tensor, tmp_path / "x.pb")
        program("run", "model.onnx", "-i", "x0=x.pb", "--save-outputs", "saved")
        assert onnx.load_tensor(tmp_path / "saved/output_0.pb").raw_data == packed.raw_data
