"""onnxruntime's options and providers."""

import enum
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rushlight._core import Error, StopSource

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL is the plain plan, and any other level the fast one."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    # rushlight's own: as the command line's --precision, and any values to return in place of the outputs.
    precision: str = "model"
    outputs: list[str] = field(default_factory=list)
    op_libraries: list[Path] = field(default_factory=list)
    # These tune ONNX Runtime without changing results. They are accepted and have no effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect."""

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Takes a library for rushlight. That of onnxruntime-extensions is skipped: its operators are built in."""
        if not any(part in Path(path).name for part in ("ortextensions", "_extensions_pydll")):
            self.op_libraries.append(Path(path).absolute())


class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that were given these options."""

    def __init__(self) -> None:
        self.stop = StopSource()
        self.log_severity_level = -1

    @property
    def terminate(self) -> bool:
        return self.stop.stop_requested()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self.stop.request_stop()
        elif self.terminate:
            self.stop = StopSource()


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if torch.cuda.is_available() else [CPU]


def get_device() -> str:
    return "GPU" if torch.cuda.is_available() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Has no effect: the library logs nothing."""


def choose_device(providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that is available."""
    for index, provider in enumerate(providers or [CPU]):
        name, settings = (provider, options[index] if options else {}) if isinstance(provider, str) else provider
        if name in get_available_providers():
            if index > 0:
                warnings.warn(f"using {name}, as the providers before it are not available", stacklevel=3)
            return f"cuda:{settings.get('device_id', 0)}" if name == CUDA else "cpu"
    raise Error(f"none of the providers {providers} is available; there is {get_available_providers()}")
