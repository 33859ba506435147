#!/usr/bin/env python3
"""Checks the archive's rushlight on a GPU: ONNX's cases, the tests of devices, and speed beside PyTorch.

It needs torch 2.11, torchvision, transformers, onnx and pytest, and no network.
"""

import argparse
import importlib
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
SECONDS = 0.5
ROUNDS = 3


def restart_with_libraries() -> None:
    """The program needs torch's libraries, and the module needs the archive's C++ library before the system's."""
    if str(HOME / "lib") in os.getenv("LD_LIBRARY_PATH", ""):
        return
    folders = [str(HOME / "lib"), str(Path(torch.__file__).parent / "lib"), os.getenv("LD_LIBRARY_PATH")]
    paths = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)), "PYTHONPATH": str(HOME / "python")}
    os.execve(sys.executable, sys.orig_argv, os.environ | paths)


def rushlight(*arguments: object) -> Any:
    command = [str(HOME / "bin/rushlight"), *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"rushlight {arguments[0]} failed: {done.stderr}")
    return json.loads(done.stdout)


def check_tests(device: str) -> bool:
    """Whether the tests that a checkout runs on its simulated device pass on a real one, and those of the module."""
    tags = "[device]~[simulated],[coverage],[ops]"
    commands: list[list[str | Path]] = [
        [HOME / "bin/rushlight_tests", tags, "--device", device, "--cases", HOME / "cases"],
        [sys.executable, "-m", "pytest", "-q", HOME / "test_cuda.py"],
    ]
    failures = [command for command in commands if subprocess.run(command).returncode != 0]
    return not failures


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
        torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def time_network(network: networks.Network, model: Path, inputs: Path, device: str) -> None:
    """Each way of running takes its turn in each round. Inputs start on the device, and outputs stay there."""
    module = network.module.to(device)
    tensors = {name: tensor.to(device) for name, tensor in network.inputs.items()}

    def eager() -> float:
        with torch.inference_mode():
            return median_ms(lambda: module(*tensors.values()), device)

    def program() -> float:
        arguments = ["bench", model, "--load-inputs", inputs, "--device", device, "--seconds", SECONDS]
        return float(rushlight(*arguments)["p50_ms"])

    provider = ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0})
    session = importlib.import_module("rushlight").InferenceSession(model, providers=[provider])
    timers: dict[str, Callable[[], float]] = {
        "eager PyTorch": eager,
        "command line": program,
        "Python": lambda: median_ms(lambda: session.run(None, tensors), device),
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in timers}
    for name, median in medians.items():
        print(f"  {name}: {median:.2f} ms ({medians['eager PyTorch'] / median:.2f}×)")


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
    print(f"{name}: {report['verdict']} over {report['values_checked']} values, {difference:.1e} from the CPU")
    for culprit in report["culprits"][:3]:
        print(f"  {culprit['cause']} in {culprit['op']} {culprit['node']}: {culprit['detail']}")
    time_network(network, model, folder / "inputs.npz", device)
    model.unlink()
    return bool(report["verdict"] == "match")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    restart_with_libraries()
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(device)}", flush=True)
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        results = [
            check_tests(device),
            check_cases(device),
            *(check_network(name, Path(folder), device) for name in networks.ON_CUDA),
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
