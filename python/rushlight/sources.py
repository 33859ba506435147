"""The forms in which a model may be given."""

import os
from pathlib import Path
from typing import Protocol

from rushlight._core import Model


class Message(Protocol):
    """An onnx.ModelProto."""

    def SerializeToString(self) -> bytes: ...


Source = str | os.PathLike[str] | bytes | Message | Model


def settled(source: Source) -> Path | bytes | Model:
    """A form that later changes to the object, or to the working folder, do not reach."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Model):
        return source
    if not hasattr(source, "SerializeToString"):
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    return source.SerializeToString()


def load(source: Source) -> Model:
    form = settled(source)
    if isinstance(form, Path):
        return Model.load(form)
    return Model.from_bytes(form) if isinstance(form, bytes) else form
