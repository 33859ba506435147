"""Judging another runtime's results, node by node."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rushlight import _core, runtimes, sources
from rushlight.operators import current_registry

Bound = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Variant:
    """rushlight under other options as the suspect, perhaps on another version of the model."""

    plan: str = "plain"
    device: str = "cpu"
    precision: str = "model"
    model: sources.Source | None = None


class Report:
    """True if the verdict is "match", and false for "mismatch" and "inconclusive".

    `details` has the keys of `rushlight compare --json`.
    """

    def __init__(self, report: _core.Report) -> None:
        self._report = report
        self.details: dict[str, Any] = json.loads(report.to_json())
        self.verdict: str = self.details["verdict"]
        self.culprits: list[dict[str, Any]] = self.details["culprits"]
        self.resolution: dict[str, float] = self.details["resolution"]

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __repr__(self) -> str:
        return self._report.explain()

    def to_html(self) -> str:
        return self._report.to_html()

    def save_reproducer(self, folder: str | os.PathLike[str]) -> bool | None:
        """Writes the first culprit as an ONNX test case, and says whether the suspect shows the fault on it too.

        That is None for a suspect that cannot be run on another model.
        """
        shows_fault = self._report.save_reproducer(folder)
        self.details = json.loads(self._report.to_json())
        return shows_fault


def _takes_model(suspect: Callable[..., Any]) -> bool:
    parameters = inspect.signature(suspect).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _reduced(suspect: Any, feeds: dict[str, Any]) -> Any:
    if isinstance(suspect, Variant):
        return suspect.plan, suspect.device, suspect.precision, suspect.model and sources.load(suspect.model)
    if isinstance(suspect, str | os.PathLike):
        return os.fspath(suspect)
    if callable(suspect):
        if _takes_model(suspect):
            return suspect
        suspect = suspect(dict(feeds))
    if isinstance(suspect, Mapping):
        return dict(suspect)
    return list(suspect) if isinstance(suspect, list | tuple) else [suspect]


def _describe(suspect: Any) -> str:
    if isinstance(suspect, runtimes.Runtime):
        return suspect.description
    if isinstance(suspect, Variant):
        other = "" if suspect.model is None else " on another model"
        options = f"plan={suspect.plan}, device={suspect.device}, precision={suspect.precision}"
        return f"rushlight {_core.version} ({options}){other}"
    if isinstance(suspect, str | os.PathLike):
        return f"the values in {os.fspath(suspect)!a}"
    return f"the function {getattr(suspect, '__qualname__', type(suspect).__name__)}" if callable(suspect) else ""


def _by_name(bound: Bound) -> dict[str, float]:
    return {} if bound is None else dict(bound) if isinstance(bound, Mapping) else {"": bound}


def compare(
    model: sources.Source,
    feeds: Mapping[str, Any],
    suspect: Any,
    *,
    atol: Bound = None,
    rtol: Bound = None,
    allow: str | None = None,
) -> Report:
    """Judges a suspect against the model in float64. The suspect is one of:

    - a dump: values by name, the outputs as a list, or the path of a .npz file, a folder or Polygraphy's JSON;
    - `suspect(feeds)`, which returns values by name or the outputs;
    - `suspect(model_bytes, feeds)`, which returns the outputs of the model it is given, and is checked node by node;
    - one of `rushlight.runtimes`, which are such functions;
    - a `Variant`.

    With `allow` as "bf16", "f16" or "tf32", the suspect need only be as good as that precision can be.
    """
    if allow not in (None, "bf16", "f16", "tf32"):
        raise ValueError(f"allow must be 'bf16', 'f16' or 'tf32', not {allow!r}")
    if any(suspect is make for make in runtimes.BY_NAME.values()):
        suspect = suspect()
    loaded, inputs = sources.load(model), dict(feeds)
    reduced = _reduced(suspect, inputs)
    name = os.fsencode(model).decode(errors="replace") if isinstance(model, str | os.PathLike) else ""
    subject = (
        name,
        _describe(suspect),
        "rushlight.compare(...)" if allow is None else f"rushlight.compare(..., allow={allow!r})",
    )
    bounds = _by_name(atol), _by_name(rtol)
    return Report(_core.compare(current_registry(), loaded, inputs, reduced, *bounds, allow or "model", subject))
