"""rushlight as an onnx.backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from rushlight.options import CPU, CUDA, get_available_providers
from rushlight.session import InferenceSession


def _provider(device: str) -> tuple[str, dict[str, int]]:
    parsed = base.Device(device)
    return CUDA if parsed.type == base.DeviceType.CUDA else CPU, {"device_id": parsed.device_id}


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self.session.get_inputs()]
            inputs = dict(zip(names, inputs if isinstance(inputs, Sequence) else [inputs], strict=True))
        names = [info.name for info in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names, rename=True)(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(InferenceSession(model, providers=[_provider(device)]))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        def untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
            return [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]

        graph = onnx.helper.make_graph([node], "node", untyped(node.input), untyped(node.output))
        opsets = [onnx.helper.make_opsetid(node.domain, kwargs["opset_version"])] if "opset_version" in kwargs else None
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        model = onnx.helper.make_model(graph, opset_imports=opsets) if opsets else onnx.helper.make_model(graph)
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _provider(device)[0] in get_available_providers()


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
