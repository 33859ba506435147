"""The benchmark's models: seeded random weights, float32, opset 17 unless they come from the dynamo exporter."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import torch
import torchvision
import transformers
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from torch import Tensor, nn

from models.text_models import sentences, tokenizer_model

Feeds = dict[str, NDArray[Any]]
# Writes the model to a path, and returns inputs for it.
Workload = Callable[[Path], Feeds]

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


def export(
    network: nn.Module,
    inputs: dict[str, Tensor],
    path: Path,
    axes: dict[str, dict[int, str]] | None = None,
    dynamo: bool = False,
) -> Feeds:
    arguments = tuple(inputs.values())
    with torch.no_grad():
        # Fresh biases and scales are all 0 or 1, which exporters merge and optimizers drop.
        for parameter in network.parameters():
            if parameter.squeeze().dim() == 1:
                parameter.add_(0.05 * torch.randn_like(parameter))
        # Statistics from real activations keep the values of a deep network in a sensible range.
        norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = None
        if norms:
            network.train()(torch.randn(4, *arguments[0].shape[1:]))
    torch.onnx.export(
        network.eval(),
        arguments,
        path,
        input_names=list(inputs),
        dynamic_axes=axes,
        opset_version=None if dynamo else OPSET,
        dynamo=dynamo,
        external_data=False,
    )
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def classifier(name: str, batch: int = 1, dynamo: bool = False) -> Workload:
    def make(path: Path) -> Feeds:
        network = torchvision.models.get_model(name)
        for module in network.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()  # ViT starts with a head of zeros.
        return export(network, {"image": torch.randn(batch, 3, 224, 224)}, path, dynamo=dynamo)

    return make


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


def unet(path: Path) -> Feeds:
    return export(UNet([32, 64, 128, 256]), {"image": torch.randn(1, 3, 256, 256)}, path)


def encoder(tokens: int, batch: int = 1, dynamo: bool = False, **sizes: int) -> Workload:
    def make(path: Path) -> Feeds:
        bert = transformers.BertModel(transformers.BertConfig.from_dict(sizes), add_pooling_layer=False)
        network = Call(bert, lambda bert, ids, mask: bert(input_ids=ids, attention_mask=mask).last_hidden_state)
        mask = torch.ones(batch, tokens, dtype=torch.int64)
        mask[:, -2:] = 0
        inputs = {"input_ids": torch.randint(30000, (batch, tokens)), "attention_mask": mask}
        return export(network, inputs, path, None if dynamo else dict.fromkeys(inputs, TOKEN_AXES), dynamo)

    return make


def quantized(workload: Workload) -> Workload:
    def make(path: Path) -> Feeds:
        source = path.with_suffix(".float.onnx")
        feeds = workload(source)
        quantize_dynamic(source, path)
        source.unlink()
        return feeds

    return make


def decoder_step(make_network: Callable[[], Any], layers: int, heads: int, head_size: int) -> Workload:
    def step(network: Any, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = network(input_ids=ids, past_key_values=cache, use_cache=True)
        present = [tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)]
        return result.logits, *present

    def make(path: Path) -> Feeds:
        past = {f"past_{i}": torch.randn(1, heads, 128, head_size) for i in range(2 * layers)}
        axes = {name: {2: "past"} for name in past}
        return export(Call(make_network(), step), {"input_ids": torch.tensor([[464]]), **past}, path, axes)

    return make


def gpt2() -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def small_llama() -> Any:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict({"num_hidden_layers": 12, **sizes}))


def recurrent(kind: type[nn.LSTM] | type[nn.GRU], width: int, batch: int, bidirectional: bool) -> Workload:
    def make(path: Path) -> Feeds:
        network = Call(kind(width, width, num_layers=2, bidirectional=bidirectional), lambda rnn, x: rnn(x)[0])
        return export(network, {"x": torch.randn(100, batch, width)}, path)

    return make


def from_text(source: str, weights: dict[str, tuple[int, ...]], inputs: dict[str, tuple[int, ...]]) -> Workload:
    def make(path: Path) -> Feeds:
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {OPSET}]> {source}')
        for name, shape in weights.items():
            values = torch.randn(shape) / shape[0] ** 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
        onnx.save(model, path)
        return {name: torch.rand(shape).numpy() for name, shape in inputs.items()}

    return make


GATED_LOOP = """
gated (float[1,64] start, float[1,64] x) => (float[1,64] last) <int64 steps = {1000}, bool always = {1}> {
  last = Loop (steps, always, start) <body = cell (int64 i, bool go, float[1,64] h) => (bool on, float[1,64] next) {
    a = MatMul (h, gate_weights)
    b = MatMul (x, input_weights)
    c = MatMul (h, state_weights)
    gate = Sigmoid (a)
    total = Add (b, c)
    candidate = Tanh (total)
    change = Sub (candidate, h)
    gated = Mul (gate, change)
    next = Add (h, gated)
    on = Identity (go)
  }>
}"""

POINTWISE_SCAN = """
smooth (float[16] start, float[10000,16] xs) => (float[16] last, float[10000,16] ys) {
  last, ys = Scan (start, xs) <
      num_scan_inputs = 1, body = step (float[16] s, float[16] x) => (float[16] next, float[16] y) {
    a = Mul (x, gain)
    b = Add (a, s)
    gate = Sigmoid (b)
    candidate = Tanh (x)
    change = Sub (candidate, s)
    gated = Mul (gate, change)
    next = Add (s, gated)
    scaled = Mul (next, gain)
    y = Relu (scaled)
  }>
}"""

IMAGE_BLEND = """
blend (float[1,3,1080,1920] a, float[1,3,1080,1920] b) => (float[1,3,1080,1920] y)
  <float half = {0.5}, float gain = {4}, float zero = {0}, float one = {1}> {
  difference = Sub (a, b)
  distance = Abs (difference)
  steep = Mul (distance, gain)
  weight = Sigmoid (steep)
  rest = Sub (one, weight)
  from_a = Mul (a, weight)
  from_b = Mul (b, rest)
  mixed = Add (from_a, from_b)
  bright = Sqrt (mixed)
  centred = Sub (bright, half)
  stretched = Mul (centred, gain)
  y = Clip (stretched, zero, one)
}"""


def trees(model: Any, classes: int | None) -> Workload:
    def make(path: Path) -> Feeds:
        rows = torch.randn(22000, 20).numpy()
        signal = np.sin(rows[:, :10]).sum(axis=1) + rows[:, 10] * rows[:, 11] + torch.randn(len(rows)).numpy()
        target = np.digitize(signal, np.linspace(-1, 1, classes - 1)) if classes else signal
        model.fit(rows[2000:], target[2000:])
        options = {"zipmap": False} if classes else None
        onnx.save(to_onnx(model, rows[:1], options=options, target_opset={"": OPSET, "ai.onnx.ml": 3}), path)
        return {"X": rows[:2000]}

    return make


def mlp(path: Path) -> Feeds:
    network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return export(network, {"x": torch.randn(1, 32)}, path)


def tokenizer(op: str, strings: int, sentences_each: int) -> Workload:
    def make(path: Path) -> Feeds:
        onnx.save(tokenizer_model(op), path)
        return {"text": np.array(["".join(sentences(sentences_each, seed + 1)) for seed in range(strings)])}

    return make


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
SQUARE = (64, 64)
IMAGE = (1, 3, 1080, 1920)

# The geometric mean is taken over these.
MAIN: dict[str, Workload] = {
    "resnet50": classifier("resnet50"),
    "mobilenet_v2": classifier("mobilenet_v2"),
    "unet": unet,
    "bert": encoder(128),
    "minilm": encoder(16, 1, False, **MINILM),
    "bert_int8": quantized(encoder(128)),
    "gpt2_step": decoder_step(gpt2, layers=12, heads=12, head_size=64),
    "lstm": recurrent(nn.LSTM, 256, batch=1, bidirectional=True),
    "loop": from_text(
        GATED_LOOP,
        dict.fromkeys(["gate_weights", "input_weights", "state_weights"], SQUARE),
        {"start": (1, 64), "x": (1, 64)},
    ),
    "scan": from_text(POINTWISE_SCAN, {"gain": (16,)}, {"start": (16,), "xs": (10000, 16)}),
    "pointwise": from_text(IMAGE_BLEND, {}, {"a": IMAGE, "b": IMAGE}),
    "forest": trees(RandomForestClassifier(100, max_depth=10, random_state=0), classes=3),
    "mlp": mlp,
}

# Relatives of those, to show whether the gains carry over.
OTHERS: dict[str, Workload] = {
    "efficientnet_b0": classifier("efficientnet_b0"),
    "convnext_tiny": classifier("convnext_tiny"),
    "vit_b_32": classifier("vit_b_32"),
    "resnet18_batch8": classifier("resnet18", batch=8, dynamo=True),
    "minilm_batch8": encoder(64, 8, True, **MINILM),
    "llama_step": decoder_step(small_llama, layers=12, heads=3, head_size=64),
    "gru": recurrent(nn.GRU, 192, batch=4, bidirectional=False),
    "boosted_trees": trees(
        GradientBoostingRegressor(n_estimators=200, max_depth=5, max_features=4, random_state=0), None
    ),
    "gpt2_tokenizer": tokenizer("GPT2Tokenizer", strings=100, sentences_each=10),
    "bert_tokenizer": tokenizer("BertTokenizer", strings=1, sentences_each=30),
}


def write(name: str, folder: Path) -> None:
    """Writes `name`.onnx, and its inputs as `name`.npz."""
    torch.manual_seed(0)
    feeds: dict[str, Any] = (MAIN | OTHERS)[name](folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **feeds)
