"""The benchmark's models: seeded random weights, float32, opset 17 unless they come from the dynamo exporter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import torch
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from torch import nn

from models import networks
from models.compressed import COMPRESSED, Workload, dynamically_quantized
from models.networks import OPSET, Feeds, Network
from models.text_models import sentences, tokenizer_model


def exported(make: Callable[..., Network], *arguments: Any, **keywords: Any) -> Workload:
    return lambda path: make(*arguments, **keywords).export(path)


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
    "resnet50": exported(networks.classifier, "resnet50"),
    "mobilenet_v2": exported(networks.classifier, "mobilenet_v2"),
    "unet": exported(networks.unet),
    "bert": exported(networks.encoder, 128),
    "minilm": exported(networks.encoder, 16, 1, False, **MINILM),
    "bert_int8": dynamically_quantized(exported(networks.encoder, 128)),
    "gpt2_step": exported(networks.decoder_step, networks.gpt2, layers=12, heads=12, head_size=64),
    "lstm": exported(networks.recurrent, nn.LSTM, 256, batch=1, bidirectional=True),
    "loop": from_text(
        GATED_LOOP,
        dict.fromkeys(["gate_weights", "input_weights", "state_weights"], SQUARE),
        {"start": (1, 64), "x": (1, 64)},
    ),
    "scan": from_text(POINTWISE_SCAN, {"gain": (16,)}, {"start": (16,), "xs": (10000, 16)}),
    "pointwise": from_text(IMAGE_BLEND, {}, {"a": IMAGE, "b": IMAGE}),
    "forest": trees(RandomForestClassifier(100, max_depth=10, random_state=0), classes=3),
    "mlp": exported(networks.mlp),
}

# Relatives of those, to show whether the gains carry over.
OTHERS: dict[str, Workload] = {
    "efficientnet_b0": exported(networks.classifier, "efficientnet_b0"),
    "convnext_tiny": exported(networks.classifier, "convnext_tiny"),
    "vit_b_32": exported(networks.classifier, "vit_b_32"),
    "resnet18_batch8": exported(networks.classifier, "resnet18", batch=8, dynamo=True),
    "minilm_batch8": exported(networks.encoder, 64, 8, True, **MINILM),
    "llama_step": exported(networks.decoder_step, networks.small_llama, layers=12, heads=3, head_size=64),
    "gru": exported(networks.recurrent, nn.GRU, 192, batch=4, bidirectional=False),
    "boosted_trees": trees(
        GradientBoostingRegressor(n_estimators=200, max_depth=5, max_features=4, random_state=0), None
    ),
    "gpt2_tokenizer": tokenizer("GPT2Tokenizer", strings=100, sentences_each=10),
    "bert_tokenizer": tokenizer("BertTokenizer", strings=1, sentences_each=30),
}


def write(name: str, folder: Path) -> None:
    """Writes `name`.onnx, and its inputs as `name`.npz."""
    torch.manual_seed(0)
    feeds: dict[str, Any] = (MAIN | OTHERS | COMPRESSED)[name](folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **feeds)
