"""Times a runtime through its Python interface, as `rushlight bench --json` times rushlight's C++."""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[dict[str, Any]], list[Any]]
Load = Callable[[Path], Run]
WARM_UP_SHARE = 0.1


def set_up_onnxruntime(threads: int) -> Load:
    library = importlib.import_module("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.register_custom_ops_library(importlib.import_module("onnxruntime_extensions").get_library_path())

    def load(model: Path) -> Run:
        session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda feeds: session.run(names, feeds)

    return load


def set_up_rushlight(threads: int) -> Load:
    library = importlib.import_module("rushlight")

    def load(model: Path) -> Run:
        session = library.InferenceSession(model, library.SessionOptions(intra_op_num_threads=threads))
        names = [output.name for output in session.get_outputs()]
        return lambda feeds: session.run(names, feeds)

    return load


def set_up_openvino(threads: int) -> Load:
    library = importlib.import_module("openvino")
    # Left to itself, OpenVINO computes in bfloat16 where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    # It would also round the activations of 4-bit products, and a decoder's cache, to 8 bits.
    settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "KV_CACHE_PRECISION": "f32"}

    def load(model: Path) -> Run:
        request = library.Core().compile_model(model, "CPU", settings).create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())

    return load


# Setting up is not timed, as starting rushlight's process is not.
RUNTIMES = {"python": set_up_rushlight, "onnxruntime": set_up_onnxruntime, "openvino": set_up_openvino}


def time_runs(run: Run, feeds: dict[str, Any], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run(feeds)
        times.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("model", type=Path)
    parser.add_argument("--load-inputs", type=Path, required=True)
    parser.add_argument("--save-outputs", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()

    load = RUNTIMES[arguments.runtime](arguments.threads)
    arrays = np.load(arguments.load_inputs).items()
    feeds = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays}
    start = time.perf_counter()
    run = load(arguments.model)
    outputs = run(feeds)
    first_result = 1000 * (time.perf_counter() - start)
    if arguments.save_outputs:
        np.savez(arguments.save_outputs, *outputs)
    time_runs(run, feeds, arguments.seconds * WARM_UP_SHARE)
    report = {
        "p50_ms": statistics.median(time_runs(run, feeds, arguments.seconds)),
        "first_result_ms": first_result,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
