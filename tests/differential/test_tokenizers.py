"""Compares the tokenizers with onnxruntime-extensions on seeded text in many scripts."""

import subprocess

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest

from models.text_models import sentences, tokenizer_model

STRINGS = 10_000


@pytest.mark.parametrize(
    "op", ["GPT2Tokenizer", "RobertaTokenizer", "CLIPTokenizer", "BertTokenizer", "HfBertTokenizer"]
)
def test_tokenizer(op, tmp_path, request):
    model = tokenizer_model(op)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    strings = sentences(STRINGS, seed=1)
    batch = 2 if "Bert" in op else 500
    onnx.save(model, tmp_path / "model.onnx")
    for first in range(0, STRINGS, batch):
        texts = np.array(strings[first : first + batch], object)
        folder = tmp_path / f"test_data_set_{first}"
        folder.mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(texts), folder / "input_0.pb")
        for index, output in enumerate(peer.run(None, {"text": texts})):
            onnx.save_tensor(onnx.numpy_helper.from_array(output), folder / f"output_{index}.pb")
    done = subprocess.run([request.config.getoption("program"), "test", tmp_path], capture_output=True, text=True)
    assert done.stdout == "1 passed, 0 failed\n"
