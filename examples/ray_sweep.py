"""Runs a model over a data set on Ray, and checks ONNX Runtime against the referee on each batch.

ray_sweep.py MODEL DATA.npz OUT.npz

The arrays of DATA are the model's inputs, cut into batches along their first axis.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import ray

import rushlight

Feeds = dict[str, Any]


def onnxruntime_outputs(model: bytes, feeds: Feeds) -> Any:
    return onnxruntime.InferenceSession(model).run(None, feeds)


class Worker:
    """The session arrives as a pickle, so the workers need no shared files."""

    def __init__(self, session: rushlight.InferenceSession, model: rushlight.Model) -> None:
        self.session = session
        self.model = model

    def process(self, feeds: Feeds) -> tuple[list[Any], bool, str]:
        report = rushlight.compare(self.model, feeds, onnxruntime_outputs)
        return self.session.run(None, feeds), bool(report), repr(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64)
    arguments = parser.parse_args()

    model = rushlight.Model.load(arguments.model)
    session = rushlight.InferenceSession(model, rushlight.SessionOptions(intra_op_num_threads=1))
    data = dict(np.load(arguments.data))
    starts = range(0, len(next(iter(data.values()))), arguments.batch)
    batches = [{name: array[start : start + arguments.batch] for name, array in data.items()} for start in starts]

    ray.init(ignore_reinit_error=True)  # RAY_ADDRESS names a cluster; without it, this machine is one.
    pool = ray.util.ActorPool([ray.remote(Worker).remote(session, model) for _ in range(arguments.workers)])
    outputs, matches, explanations = zip(
        *pool.map(lambda worker, feeds: worker.process.remote(feeds), batches), strict=True
    )

    columns = zip(session.get_outputs(), zip(*outputs, strict=True), strict=True)
    results: Feeds = {info.name: np.concatenate(parts) for info, parts in columns}
    np.savez(arguments.out, **results)
    for start, match, explanation in zip(starts, matches, explanations, strict=True):
        if not match:
            print(f"batch from row {start}: {explanation}")
    print(f"{sum(matches)} of {len(matches)} batches match")


if __name__ == "__main__":
    main()
