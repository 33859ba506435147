"""The benchmark's PyTorch networks, with seeded random weights. They need only torchvision and transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

Feeds = dict[str, NDArray[Any]]

OPSET = 17
TOKEN_AXES = {0: "batch", 1: "tokens"}


class Call(nn.Module):
    """Makes a module of a function that is given `network` and the inputs."""

    def __init__(self, network: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.network, *inputs)


@dataclass
class Network:
    module: nn.Module
    inputs: dict[str, Tensor]
    axes: dict[str, dict[int, str]] | None = None
    dynamo: bool = False

    def export(self, path: Path) -> Feeds:
        arguments = tuple(self.inputs.values())
        with torch.no_grad():
            # Fresh biases and scales are all 0 or 1, which exporters merge and optimizers drop.
            for parameter in self.module.parameters():
                if parameter.squeeze().dim() == 1:
                    parameter.add_(0.05 * torch.randn_like(parameter))
            # Statistics from real activations keep the values of a deep network in a sensible range.
            norms = [module for module in self.module.modules() if isinstance(module, nn.BatchNorm2d)]
            for norm in norms:
                norm.momentum = None
            if norms:
                self.module.train()(torch.randn(4, *arguments[0].shape[1:]))
        torch.onnx.export(
            self.module.eval(),
            arguments,
            path,
            input_names=list(self.inputs),
            dynamic_axes=self.axes,
            opset_version=None if self.dynamo else OPSET,
            dynamo=self.dynamo,
            external_data=False,
        )
        return {name: tensor.numpy() for name, tensor in self.inputs.items()}


def classifier(name: str, batch: int = 1, dynamo: bool = False) -> Network:
    network = torchvision.models.get_model(name)
    for module in network.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()  # ViT starts with a head of zeros.
    return Network(network, {"image": torch.randn(batch, 3, 224, 224)}, dynamo=dynamo)


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
            return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.BatchNorm2d(outputs), nn.ReLU())

        self.down = nn.ModuleList(block(a, b) for a, b in zip([3, *widths], widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Any:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def unet() -> Network:
    return Network(UNet([32, 64, 128, 256]), {"image": torch.randn(1, 3, 256, 256)})


def encoder(tokens: int, batch: int = 1, dynamo: bool = False, **sizes: int) -> Network:
    bert = transformers.BertModel(transformers.BertConfig.from_dict(sizes), add_pooling_layer=False)
    network = Call(bert, lambda bert, ids, mask: bert(input_ids=ids, attention_mask=mask).last_hidden_state)
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[:, -2:] = 0
    inputs = {"input_ids": torch.randint(30000, (batch, tokens)), "attention_mask": mask}
    return Network(network, inputs, None if dynamo else dict.fromkeys(inputs, TOKEN_AXES), dynamo)


def decoder_step(make_network: Callable[[], Any], layers: int, heads: int, head_size: int) -> Network:
    def step(network: Any, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = network(input_ids=ids, past_key_values=cache, use_cache=True)
        present = [tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)]
        return result.logits, *present

    past = {f"past_{i}": torch.randn(1, heads, 128, head_size) for i in range(2 * layers)}
    axes = {name: {2: "past"} for name in past}
    return Network(Call(make_network(), step), {"input_ids": torch.tensor([[464]]), **past}, axes)


def gpt2() -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def small_llama() -> Any:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict({"num_hidden_layers": 12, **sizes}))


def recurrent(kind: type[nn.LSTM] | type[nn.GRU], width: int, batch: int, bidirectional: bool) -> Network:
    network = Call(kind(width, width, num_layers=2, bidirectional=bidirectional), lambda rnn, x: rnn(x)[0])
    return Network(network, {"x": torch.randn(100, batch, width)})


def mlp() -> Network:
    network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return Network(network, {"x": torch.randn(1, 32)})


# What the CUDA archive times.
ON_CUDA: dict[str, Callable[[], Network]] = {
    "resnet50": lambda: classifier("resnet50"),
    "bert": lambda: encoder(128),
    "gpt2_step": lambda: decoder_step(gpt2, layers=12, heads=12, head_size=64),
}
