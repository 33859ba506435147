"""Writes drawn cases into a folder for the model fuzzer, each with its inputs as their defaults."""

import sys
from pathlib import Path

import draws
import microsoft_draws
import onnx

for family in draws.FAMILIES + microsoft_draws.FAMILIES:
    for seed in range(60):
        model, feeds = draws.make_model(family(draws.Draw(seed)), constant_parameters=seed % 2 == 1)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in feeds.items())
        onnx.save(model, Path(sys.argv[1]) / f"{family.__name__}_{seed}.onnx")
