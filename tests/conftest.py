import subprocess
from pathlib import Path

import onnx.parser
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).parents[1]


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=60, help="cases for each family of operators")
    parser.addoption("--program", default="build/bin/rushlight")


@pytest.fixture
def parse():
    def parse(source, opset=21, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> {source}')
        model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
        return model

    return parse


@pytest.fixture
def program(tmp_path):
    def run(*arguments, status=0, name="rushlight"):
        command = [ROOT / "build/bin" / name, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status == 2 else done.stdout

    return run
