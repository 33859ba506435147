#!/usr/bin/env python3
"""Checks the archive's rushlight on a GPU: the conformance cases, CUDA against the CPU, and speed beside PyTorch.

It needs torch 2.11, torchvision, transformers and onnx, and no network.
"""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models import networks

HOME = Path(__file__).resolve().parent
SECONDS = 2


def rushlight(*arguments: object) -> Any:
    libraries = os.pathsep.join(filter(None, [str(Path(torch.__file__).parent / "lib"), os.getenv("LD_LIBRARY_PATH")]))
    command = [str(HOME / "bin/rushlight"), *map(str, arguments), "--json"]
    done = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": libraries}, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"rushlight {arguments[0]} failed: {done.stderr}")
    return json.loads(done.stdout)


def check_cases(device: str) -> bool:
    """Whether every case that passes on the CPU passes on the device."""
    is_good = True
    for plan in ("plain", "fast"):
        reports = {
            place: rushlight("test", HOME / "cases", "--plan", plan, "--device", place) for place in {"cpu", device}
        }
        print(
            f"{plan} plan:",
            ", ".join(f"{r['passed']} of {len(r['cases'])} cases pass on {place}" for place, r in reports.items()),
        )
        for on_cpu, case in zip(reports["cpu"]["cases"], reports[device]["cases"], strict=True):
            if on_cpu["status"] == "pass" != case["status"]:
                print(f"  {case['name']}: {case['message']}")
                is_good = False
    return is_good


def median_ms(run: Callable[[], object], device: str) -> float:
    times: list[float] = []
    end = time.perf_counter() + SECONDS
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def time_onnxruntime(model: Path, feeds: networks.Feeds, device: str) -> str:
    library = importlib.util.find_spec("onnxruntime") and importlib.import_module("onnxruntime")
    if device == "cpu" or not library or "CUDAExecutionProvider" not in library.get_available_providers():
        return ""
    settings = {"use_tf32": 0, "device_id": torch.device(device).index or 0}
    session = library.InferenceSession(model, providers=[("CUDAExecutionProvider", settings)])
    return f", ONNX Runtime (with its copies) {median_ms(lambda: session.run(None, feeds), device):.2f} ms"


def check_network(name: str, folder: Path, device: str) -> bool:
    """Whether the device's outputs are as close to float64 as rounding allows, as the CPU's are."""
    torch.manual_seed(0)
    network = networks.ON_CUDA[name]()
    model = folder / f"{name}.onnx"
    feeds: dict[str, Any] = network.export(model)
    np.savez(folder / "inputs.npz", **feeds)
    common = [model, "--load-inputs", folder / "inputs.npz"]
    outputs = {}
    for place in {"cpu", device}:
        rushlight("run", *common, "--device", place, "--save-outputs", folder / "outputs.npz")
        outputs[place] = next(iter(np.load(folder / "outputs.npz").values()))
    difference = np.linalg.norm(outputs[device] - outputs["cpu"]) / np.linalg.norm(outputs["cpu"])
    report = rushlight("compare", *common, "--against", f"--device {device}")

    ours = rushlight("bench", *common, "--device", device, "--seconds", SECONDS)["p50_ms"]
    module, inputs = network.module.to(device), [tensor.to(device) for tensor in network.inputs.values()]
    with torch.inference_mode():
        eager = median_ms(lambda: module(*inputs), device)
    print(f"{name}: {report['verdict']} over {report['values_checked']} values, {difference:.1e} from the CPU")
    for culprit in report["culprits"][:3]:
        print(f"  {culprit['cause']} in {culprit['op']} {culprit['node']}: {culprit['detail']}")
    peer = time_onnxruntime(model, feeds, device)
    print(f"  rushlight {ours:.2f} ms, eager PyTorch {eager:.2f} ms ({eager / ours:.2f}×){peer}")
    model.unlink()
    return bool(report["verdict"] == "match")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    print(
        f"torch {torch.__version__} on",
        "the CPU: this says nothing about CUDA" if device == "cpu" else torch.cuda.get_device_name(device),
    )
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        results = [check_cases(device), *(check_network(name, Path(folder), device) for name in networks.ON_CUDA)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
