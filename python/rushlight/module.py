"""An ONNX model as a torch.nn.Module."""

import operator
import os
from typing import Any

import torch

from rushlight import sources
from rushlight._core import Error, Model, Session
from rushlight.operators import current_registry


class Module(torch.nn.Module):
    """Its parameters are the model's floating-point initializers, under their own names where torch allows that.

    Gradients flow to them and to the inputs. `double()` runs the whole model in float64.
    """

    def __init__(self, model: sources.Source) -> None:
        super().__init__()
        self._model = sources.load(model)
        self._registry = current_registry()
        self._sessions: dict[tuple[str, str], Session] = {}
        self._paths: dict[str, str] = {}
        self._narrow: set[str] = set()
        for name, value, is_learnt in self._model.weights():
            self._paths[name] = self._adopt(name, torch.nn.Parameter(value, requires_grad=is_learnt))
            if value.dtype != torch.float64:
                self._narrow.add(name)
        self._session("cpu", "model")

    def _adopt(self, name: str, parameter: torch.nn.Parameter) -> str:
        """A name with dots becomes nested modules, so that state_dict() has the keys of the exported network."""
        owner: torch.nn.Module = self
        *folders, leaf = [part or "_" for part in name.split(".")]
        path = []
        for folder in folders:
            while hasattr(owner, folder) and folder not in owner._modules:
                folder += "_"
            if not hasattr(owner, folder):
                owner.add_module(folder, torch.nn.Module())
            owner = getattr(owner, folder)
            path.append(folder)
        while hasattr(owner, leaf):
            leaf += "_"
        owner.register_parameter(leaf, parameter)
        return ".".join([*path, leaf])

    def _session(self, device: str, precision: str) -> Session:
        if (device, precision) not in self._sessions:
            model = self._model.with_weights_as_inputs()
            self._sessions[device, precision] = Session(model, self._registry, "plain", device, precision)
        return self._sessions[device, precision]

    def weights(self) -> dict[str, torch.Tensor]:
        """The parameters by the names of their initializers."""
        return {name: operator.attrgetter(path)(self) for name, path in self._paths.items()}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Takes the model's inputs in order or by name, and gives its output, or a tuple if it has several."""
        declared = [info for info in self._session("cpu", "model").inputs if info.name not in self._paths]
        if len(inputs) > len(declared):
            raise Error(f"the model takes {len(declared)} inputs, not {len(inputs)}")
        feeds = self.weights() | {info.name: value for info, value in zip(declared, inputs, strict=False)} | named
        tensors = {name: value for name, value in feeds.items() if isinstance(value, torch.Tensor)}
        narrow = self._narrow | {info.name for info in declared if info.type != "tensor(double)"}
        is_widened = any(tensors[name].dtype == torch.float64 for name in narrow & tensors.keys())
        device = next((str(tensor.device) for tensor in tensors.values() if not tensor.is_cpu), "cpu")
        outputs = self._session(device, "f64" if is_widened else "model").run(None, feeds, None, True, [], {})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def to_model(self) -> Model:
        """The model with the present weights, in the types that it declares."""
        return self._model.with_weights(self.weights())

    def save(self, path: str | os.PathLike[str]) -> None:
        self.to_model().save(path)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_sessions": {}, "_registry": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _registry=current_registry())
