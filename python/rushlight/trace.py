"""Building ONNX graphs by computing with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rushlight import _core, sources
from rushlight._core import Traced, bert_tokens, cat, gpt2_text, gpt2_tokens, imagenet_input, top_k, where
from rushlight.operators import current_registry

__all__ = [
    "Step",
    "Traced",
    "Tracer",
    "bert_tokens",
    "cat",
    "gpt2_text",
    "gpt2_tokens",
    "imagenet_input",
    "top_k",
    "where",
]


@dataclass(frozen=True)
class Step:
    """What a loop's body returns if it has more to say than its states."""

    states: Traced | Sequence[Traced] = ()
    scanned: Traced | Sequence[Traced] = ()
    keep_going: Traced | None = None


class Tracer(_core.Tracer):
    """Records a graph. Where a call has several results they come as a tuple."""

    def __init__(self, opset: int = 21, verify: bool = False) -> None:
        super().__init__(current_registry(), opset, verify)

    def call(self, model: sources.Source, *arguments: Any) -> Any:
        """Inlines a model."""
        return self._call(sources.load(model), *arguments)
