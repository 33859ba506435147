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
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models import networks

HOME = Path(__file__).resolve().parent
DEVICE_TESTS = ("[device]~[simulated]", "[coverage]", "[ops]", "Each element of a random graph*")
SECONDS = 0.5
ROUNDS = 3
NEW_TOKENS = 64
LARGEST_DIFFERENCE = 1e-4  # Rounding to TF32 would exceed it.

Tensors = dict[str, torch.Tensor]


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


def passes(*command: str | Path) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout.strip())
    return done.returncode == 0


def check_tests(tests: str, device: str) -> bool:
    """Whether some tests that a checkout runs on its simulated device pass on a real one."""
    return passes(HOME / "bin/rushlight_tests", tests, "--device", device, "--cases", HOME / "cases")


def check_cases(plan: str, device: str) -> bool:
    """Whether every case that passes on the CPU passes on the device."""
    cpu, gpu = (rushlight("test", HOME / "cases", "--plan", plan, "--device", place) for place in ("cpu", device))
    print(f"{plan} plan: of {len(cpu['cases'])} cases, {cpu['passed']} pass on the CPU and {gpu['passed']} on {device}")
    pairs = zip(cpu["cases"], gpu["cases"], strict=True)
    missed = [case for on_cpu, case in pairs if on_cpu["status"] == "pass" != case["status"]]
    for case in missed:
        print(f"  {case['name']}: {case['message']}")
    return not missed


def check_network(model: Path, device: str) -> bool:
    """Whether the device's values are as close to float64 as rounding allows."""
    report = rushlight("compare", model, "--load-inputs", model.with_suffix(".npz"), "--against", f"--device {device}")
    print(f"{model.stem}: {report['verdict']} over {report['values_checked']} values")
    for culprit in report["culprits"][:3]:
        print(f"  {culprit['cause']} in {culprit['op']} {culprit['node']}: {culprit['detail']}")
    return bool(report["verdict"] == "match")


def median_ms(run: Callable[[], object], device: str, least_runs: int = 5) -> float:
    times: list[float] = []
    end = time.perf_counter() + SECONDS
    while len(times) < least_runs or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def print_times(timers: dict[str, Callable[[], float]]) -> None:
    """Each way of running takes its turn in each round."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in timers}
    for name, median in medians.items():
        print(f"  {name}: {median:.2f} ms ({medians['eager PyTorch'] / median:.2f}×)")


def time_generation(runs: dict[str, Callable[[Tensors], Any]], first: Tensors, device: str) -> None:
    """The time of a step when each step's cache is fed to the next, so that no two steps have the same shapes."""

    def generate(run: Callable[[Tensors], Any]) -> None:
        tensors = first
        for _ in range(NEW_TOKENS):
            logits, *cache = run(tensors)
            tensors = dict(zip(first, [logits.argmax(-1), *cache], strict=True))

    def step_ms(run: Callable[[Tensors], Any]) -> float:
        return median_ms(partial(generate, run), device, least_runs=1) / NEW_TOKENS

    print(f"  a step of {NEW_TOKENS}, as the cache grows:")
    print_times({name: partial(step_ms, run) for name, run in runs.items()})


def time_network(network: networks.Network, model: Path, device: str) -> bool:
    """Inputs start on the device, and outputs stay there. Returns whether the last results are PyTorch's."""
    module = network.module.to(device)
    tensors = {name: tensor.to(device) for name, tensor in network.inputs.items()}

    def eager(inputs: Tensors) -> Any:
        with torch.inference_mode():
            return module(*inputs.values())

    def in_python(captures: bool) -> Callable[[Tensors], Any]:
        settings = {"device_id": torch.device(device).index or 0, "enable_cuda_graph": captures}
        provider = ("CUDAExecutionProvider", settings)
        return partial(importlib.import_module("rushlight").InferenceSession(model, providers=[provider]).run, None)

    def program() -> float:
        arguments = ["--load-inputs", model.with_suffix(".npz"), "--device", device, "--seconds", SECONDS]
        return float(rushlight("bench", model, *arguments)["p50_ms"])

    print(f"{model.stem}:")
    runs = {"eager PyTorch": eager, "Python": in_python(True), "Python, without graphs": in_python(False)}
    timers: dict[str, Callable[[], float]] = {
        name: partial(median_ms, partial(run, tensors), device) for name, run in runs.items()
    }
    print_times(timers | {"command line": program})
    expected, actual = eager(tensors), runs["Python"](tensors)[0]
    is_decoder = isinstance(expected, tuple)
    if is_decoder:
        time_generation(runs, tensors, device)
        expected = expected[0]
    difference = float((actual - expected).norm() / expected.norm())
    print(f"  the result is {difference:.1e} from PyTorch's")
    return difference < LARGEST_DIFFERENCE


def export(name: str, folder: Path) -> networks.Network:
    torch.manual_seed(0)
    network = networks.ON_CUDA[name]()
    feeds: dict[str, Any] = network.export(folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **feeds)
    return network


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
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # The checks are processes that run side by side. All have ended before anything is timed.
        with ThreadPoolExecutor() as pool:
            checks = [pool.submit(check_tests, tests, device) for tests in DEVICE_TESTS]
            checks.append(pool.submit(passes, sys.executable, "-m", "pytest", "-q", HOME / "test_cuda.py"))
            checks += [pool.submit(check_cases, plan, device) for plan in ("plain", "fast")]
            exported = {}
            for name in networks.ON_CUDA:
                exported[name] = export(name, folder)
                checks.append(pool.submit(check_network, folder / f"{name}.onnx", device))
        results = [check.result() for check in checks]
        results += [time_network(network, folder / f"{name}.onnx", device) for name, network in exported.items()]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
