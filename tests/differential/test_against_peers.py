"""Compares rushlight with ONNX Runtime and onnx.reference.

Each peer is wrong in places, so a case fails if rushlight matches neither. Where the specification shows
that the peers which can run a case are all wrong, `peer_faults.py` says so, and tests/ops holds the right value.
"""

import json
import subprocess
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import draws
import microsoft_draws
import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from peer_faults import is_known_fault

onnxruntime.set_default_logger_severity(4)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    with warnings.catch_warnings(action="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


PEERS = {"onnxruntime": run_onnxruntime, "reference": run_reference}


def write_case(folder, model, feeds, outputs):
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    for prefix, values in (("input", feeds.values()), ("output", outputs)):
        for index, value in enumerate(map(np.asarray, values)):
            tensor = onnx.numpy_helper.from_array(value.astype(object) if value.dtype.kind == "U" else value)
            onnx.save_tensor(tensor, data / f"{prefix}_{index}.pb")
    # The peers round each step of a float16 computation.
    tolerance = 1e-2 if feeds["x0"].dtype == np.float16 else 1e-4
    (folder / "data.json").write_text(json.dumps({"rtol": tolerance, "atol": tolerance}))


@pytest.mark.parametrize("family", draws.FAMILIES + microsoft_draws.FAMILIES, ids=lambda family: family.__name__)
def test_family(family, tmp_path, request):
    cases = [family(draws.Draw(seed)) for seed in range(request.config.getoption("draws"))]
    worker = ProcessPoolExecutor(1)
    for seed, case in enumerate(cases):
        model, feeds = draws.make_model(case, constant_parameters=seed % 2 == 1)
        for peer, run in PEERS.items():
            if is_known_fault(peer, case):
                continue
            try:
                outputs = worker.submit(run, model, feeds).result()
            except BrokenProcessPool:  # Some empty tensors crash ONNX Runtime.
                worker = ProcessPoolExecutor(1)
            except Exception:  # A peer need not support every case.
                continue
            else:
                write_case(tmp_path / f"{seed} {peer}", model, feeds, outputs)
    worker.shutdown()

    for plan in ("plain", "fast"):
        command = [request.config.getoption("program"), "test", tmp_path, "--plan", plan, "--json"]
        verdicts = {}
        for result in json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["cases"]:
            seed, peer = result["name"].split()
            verdicts.setdefault(int(seed), {})[peer] = result["message"]
        assert len(verdicts) > len(cases) / 2, "the peers ran too few of the cases"
        disagreements = [
            f"seed {seed}: {cases[seed].op}-{cases[seed].opset} {cases[seed].attributes} on "
            f"{[x if x is None else f'{x.dtype}{list(x.shape)}' for x in cases[seed].inputs]}: {messages}"
            for seed, messages in verdicts.items()
            if all(messages.values())
        ]
        if disagreements:
            pytest.fail("\n".join([f"{plan} plan", *disagreements]), pytrace=False)
