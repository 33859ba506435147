"""onnxruntime's InferenceSession."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rushlight import sources
from rushlight._core import Error, NodeArg, Session
from rushlight.operators import current_registry
from rushlight.options import CPU, CUDA, GraphOptimizationLevel, Provider, RunOptions, SessionOptions, choose_device


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _stamps(files: list[Path]) -> list[tuple[Path, int, int]]:
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


class InferenceSession:
    """A model that is ready to run, from many threads at once. A pickle of it holds the whole model."""

    def __init__(
        self,
        path_or_bytes: sources.Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._source = sources.settled(path_or_bytes)
        self._options = copy.deepcopy(sess_options or SessionOptions())
        self._device = choose_device(providers, provider_options)
        self._compile()

    def _compile(self) -> None:
        options = self._options
        registry = current_registry().copy() if options.op_libraries else current_registry()
        for library in options.op_libraries:
            registry.load_library(library)
        model = sources.load(self._source)
        self._stamps = _stamps(model.files)
        plan = "plain" if options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL else "fast"
        self._session = Session(
            model,
            registry,
            plan,
            self._device,
            options.precision,
            options.intra_op_num_threads,
            options.outputs,
            consume=model is not self._source,
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        give_away: Iterable[str] = (),
        into: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """NumPy arrays give NumPy arrays. If any input is a torch tensor, the outputs are too.

        The run may write to the inputs that `give_away` names, so that a decoder's cache grows in place. `into` maps
        the names of outputs to arrays or tensors that receive them.
        """
        feeds = input_feed if isinstance(input_feed, dict) else dict(input_feed)
        stop = run_options.stop if run_options else None
        return self._session.run(output_names, feeds, stop, False, list(give_away), dict(into) if into else {})

    def get_inputs(self) -> list[NodeArg]:
        return self._session.inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._session.outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._session.optional_inputs

    def get_modelmeta(self) -> ModelMetadata:
        model = self._session.header
        return ModelMetadata(
            model.producer_name, model.graph_name, model.domain, model.doc, model.version, dict(model.metadata)
        )

    def get_providers(self) -> list[str]:
        return [CPU] if self._device == "cpu" else [CUDA, CPU]

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def __getstate__(self) -> tuple[Any, ...]:
        source = self._source
        # A session keeps only packed weights, so they are read again.
        if isinstance(source, Path):
            files = [file for file, *_ in self._stamps]
            if not files or not all(file.exists() for file in files) or _stamps(files) != self._stamps:
                raise Error(f"cannot pickle the session: '{source}' has changed since it was loaded")
            source = sources.load(source).to_bytes()
        return source, self._options, self._device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._source, self._options, self._device = state
        self._compile()
