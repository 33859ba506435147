"""Pretrained networks as people deploy them: quantized, in float16, or with 4-bit weights. They are downloaded."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torchvision.transforms.v2 as transforms
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from sklearn.datasets import load_sample_images

from models.networks import OPSET, TOKEN_AXES, Call, Feeds
from models.pretrained import TEXT

# Writes the model to a path, and returns inputs for it.
Workload = Callable[[Path], Feeds]

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CALIBRATION_IMAGES = 16


def photographs(count: int) -> Iterator[Feeds]:
    """Random crops of the two photographs that come with scikit-learn, normalized as for ImageNet."""
    originals = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    crop = transforms.RandomResizedCrop(224, scale=(0.03, 1))
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    for index in range(count):
        yield {"image": normalize(crop(originals[index % 2]))[None].contiguous().numpy()}


def token_ids(model: str, count: int) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model)(TEXT * count, return_tensors="np").input_ids[:, :count]


def export(module: torch.nn.Module, feeds: Feeds, path: Path, **options: Any) -> None:
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        module.eval(), arguments, path, input_names=list(feeds), opset_version=OPSET, dynamo=False, **options
    )


def classifier(name: str) -> Workload:
    def make(path: Path) -> Feeds:
        (feeds,) = photographs(1)
        export(timm.create_model(name, pretrained=True), feeds, path)
        return feeds

    return make


def sentence_encoder(path: Path) -> Feeds:
    ids = token_ids(SENTENCE_MODEL, 128)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    bert = transformers.AutoModel.from_pretrained(SENTENCE_MODEL)
    network = Call(bert, lambda bert, ids, mask: bert(input_ids=ids, attention_mask=mask).last_hidden_state)
    export(network, feeds, path, dynamic_axes=dict.fromkeys(feeds, TOKEN_AXES))
    return feeds


def decoder_feeds(path: Path, past: int, tokens: int) -> Feeds:
    """For `tokens` tokens of a text, with the cache that the model itself makes of the `past` ones before them."""
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    config = transformers.AutoConfig.from_pretrained(LANGUAGE_MODEL)
    ids = token_ids(LANGUAGE_MODEL, past + tokens)

    def feeds(begin: int, end: int, cache: list[Any]) -> Feeds:
        given = {"input_ids": ids[:, begin:end], "attention_mask": np.ones_like(ids[:, :end])}
        given |= {"position_ids": np.arange(begin, end)[None]} if "position_ids" in names else {}
        return given | dict(zip(names[len(given) :], cache, strict=True))

    empty = [np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)] * 2 * config.num_hidden_layers
    return feeds(past, past + tokens, session.run(None, feeds(0, past, empty))[1:] if past else empty)


def exported_decoder(path: Path) -> Feeds:
    """With the inputs and outputs of optimum's export, for one step on 256 tokens."""
    network = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    config = network.config

    def step(network: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer in range(config.num_hidden_layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = network(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    sizes = {"input_ids": 2, "attention_mask": 5, "position_ids": 2}
    tokens: Feeds = {name: np.ones((1, size), np.int64) for name, size in sizes.items()}
    shape = (1, config.num_key_value_heads, 3, config.head_dim)
    past: Feeds = {f"past_key_values.{part}": np.ones(shape, np.float32) for part in parts}
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in tokens} | {
        name: {0: "batch", 2: "past"} for name in past
    }
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    export(Call(network, step), tokens | past, path, dynamic_axes=axes, output_names=outputs)
    return decoder_feeds(path, past=256, tokens=1)


def built_decoder(past: int, tokens: int) -> Workload:
    """As onnxruntime-genai's builder writes it, with 4-bit weights."""

    def make(path: Path) -> Feeds:
        with tempfile.TemporaryDirectory() as folder:
            # Importing onnx first loads the environment's C++ library, and not the system's older one.
            builder = "import onnx, runpy; runpy.run_module('onnxruntime_genai.models.builder', run_name='__main__')"
            transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL).save_pretrained(f"{folder}/source")
            transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL).save_pretrained(f"{folder}/source")
            options = "-i source -o built -c cache -p int4 -e cpu --extra_options hf_token=false".split()
            subprocess.run([sys.executable, "-c", builder, *options], cwd=folder, check=True, capture_output=True)
            onnx.save(onnx.load(f"{folder}/built/model.onnx"), path)
        return decoder_feeds(path, past, tokens)

    return make


class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: Iterator[Feeds]) -> None:
        self.samples = samples

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def statically_quantized(workload: Workload, form: str) -> Workload:
    """With int8 weights that have a scale for each channel, and uint8 activations."""

    def make(path: Path) -> Feeds:
        feeds = workload(path)
        reader = Calibration(photographs(CALIBRATION_IMAGES))
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        quantization.quantize_static(path, path, reader, quantization.QuantFormat[form], per_channel=True, **types)
        return feeds

    return make


def dynamically_quantized(workload: Workload, weights: str = "QInt8") -> Workload:
    def make(path: Path) -> Feeds:
        feeds = workload(path)
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType[weights])
        return feeds

    return make


def with_4_bit_weights(workload: Workload) -> Workload:
    def make(path: Path) -> Feeds:
        feeds = workload(path)
        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
        return feeds

    return make


def in_float16(workload: Workload) -> Workload:
    def make(path: Path) -> Feeds:
        feeds = workload(path)
        onnx.save(convert_float_to_float16(onnx.load(path)), path)
        return {name: value.astype(np.float16) if value.dtype == np.float32 else value for name, value in feeds.items()}

    return make


RESNET50 = classifier("resnet50.a1_in1k")

COMPRESSED: dict[str, Workload] = {
    "resnet50_qdq": statically_quantized(RESNET50, "QDQ"),
    "resnet50_qoperator": statically_quantized(RESNET50, "QOperator"),
    "mobilenet_v2_qoperator": statically_quantized(classifier("mobilenetv2_100.ra_in1k"), "QOperator"),
    "resnet18_dynamic": dynamically_quantized(classifier("resnet18.a1_in1k"), "QUInt8"),
    "resnet50_float16": in_float16(RESNET50),
    "minilm_float16": in_float16(sentence_encoder),
    "smollm_int4_step": built_decoder(past=256, tokens=1),
    "smollm_int4_prompt": built_decoder(past=0, tokens=128),
    "smollm_float16_step": in_float16(exported_decoder),
    "smollm_q4f16_step": in_float16(with_4_bit_weights(exported_decoder)),
}
