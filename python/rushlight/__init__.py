"""Runs ONNX models on libtorch. `import rushlight as ort` stands in for onnxruntime."""

import importlib
from types import ModuleType

# Its libraries must be the ones that the extension binds to, so it comes first.
import torch as _torch  # noqa: F401

from rushlight import runtimes, trace
from rushlight._core import Error, Model, NodeArg
from rushlight._core import version as __version__
from rushlight.module import Module
from rushlight.operators import register_op
from rushlight.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from rushlight.parity import Report, Variant, compare
from rushlight.session import InferenceSession, ModelMetadata

__all__ = [
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Model",
    "ModelMetadata",
    "Module",
    "NodeArg",
    "Report",
    "RunOptions",
    "SessionOptions",
    "Variant",
    "__version__",
    "compare",
    "get_available_providers",
    "get_device",
    "register_op",
    "runtimes",
    "set_default_logger_severity",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    """Only the backend needs the onnx package."""
    if name == "backend":
        return importlib.import_module("rushlight.backend")
    raise AttributeError(f"module 'rushlight' has no attribute '{name}'")
