"""Exported networks on the simulated device, which lives in the C++ tests."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers

from models import networks

TESTS = Path(__file__).parents[2] / "build/bin/rushlight_tests"
# The transformers have the graphs of BERT and GPT-2, with fewer and narrower layers.
NETWORKS = {
    "resnet50": lambda: networks.classifier("resnet50"),
    "bert": lambda: networks.encoder(128, hidden_size=96, num_hidden_layers=2, intermediate_size=128),
    "gpt2_step": lambda: networks.decoder_step(
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=96, n_layer=2)), 2, 12, 8
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_reads_nothing_back_before_its_outputs(name, tmp_path):
    np.savez(tmp_path / "m.npz", **NETWORKS[name]().export(tmp_path / "m.onnx"))
    environment = os.environ | {"RUSHLIGHT_MODEL": str(tmp_path / "m.onnx")}
    done = subprocess.run([TESTS, "[network]"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
