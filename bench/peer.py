"""Times ONNX Runtime or OpenVINO as `rushlight bench --json` times rushlight."""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_extensions

Run = Callable[[dict[str, Any]], list[Any]]
WARM_UP_SHARE = 0.1


def load_onnxruntime(library: Any, model: Path, threads: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if "tokenizer" in model.name:
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: session.run(names, feeds)


def load_openvino(library: Any, model: Path, threads: int) -> Run:
    # Left to itself, OpenVINO computes in bfloat16 where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = library.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


LOADERS = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}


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
    parser.add_argument("runtime", choices=LOADERS)
    parser.add_argument("model", type=Path)
    parser.add_argument("--load-inputs", type=Path, required=True)
    parser.add_argument("--save-outputs", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()

    library = importlib.import_module(arguments.runtime)
    arrays = np.load(arguments.load_inputs).items()
    feeds = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays}
    start = time.perf_counter()
    run = LOADERS[arguments.runtime](library, arguments.model, arguments.threads)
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
