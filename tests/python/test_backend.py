import re
import unittest
from pathlib import Path

import numpy as np
import onnx.backend.test

import rushlight.backend


class Runner(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *arguments, **keywords):
        # The runner takes len() of each item of a sequence, which fails on the expected scalar in test_loop16_seq_none.
        if isinstance(ref_outputs, np.ndarray) and ref_outputs.ndim == 0:
            ref_outputs, outputs = [ref_outputs], [outputs]
        super().assert_similar_outputs(ref_outputs, outputs, *arguments, **keywords)


def test_the_official_runner_fails_only_the_cases_that_may_differ():
    listing = (Path(__file__).parents[1] / "ops/conformance_test.cpp").read_text()
    may_differ = "".join(re.findall(r'"(.+)"', listing[listing.index("kMayDiffer") : listing.index("TEST_CASE")]))
    groups = Runner(rushlight.backend).test_cases
    tests = [
        group(name)
        for title, group in groups.items()
        for name in dir(group)
        if name.endswith("_cpu") and title != "OnnxBackendRealModelTest"
    ]
    result = unittest.TestResult()
    unittest.TestSuite(tests).run(result)
    failed = {test.id().split(".")[-1].removesuffix("_cpu"): cause for test, cause in result.failures + result.errors}
    assert (result.testsRun, result.skipped) == (2251, [])
    assert {name: cause[-300:] for name, cause in failed.items() if not re.fullmatch(may_differ, name)} == {}


def test_a_single_node_runs():
    node = onnx.helper.make_node("Add", ["a", "a"], ["b"])
    assert rushlight.backend.run_node(node, [np.ones(1), np.ones(1)]).b == [2]
