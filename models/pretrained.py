"""Writes pretrained T5, Whisper and int8 MiniLM as ONNX test cases, for bench/parity.py. It downloads the weights."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

TEXT = (
    "Summarize: The lighthouse keeper counted the ships each evening, wrote their names into a worn book, and trimmed "
    "the wick before the fog came in from the northern banks."
)


class Named(torch.nn.Module):
    """Gives a network its inputs by name, and takes its first output."""

    def __init__(self, network: torch.nn.Module, names: list[str], **options: Any) -> None:
        super().__init__()
        self.network, self.names, self.options = network, names, options

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.network(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def export(network: torch.nn.Module, inputs: dict[str, torch.Tensor], folder: Path, **options: Any) -> Any:
    """Returns the network's own output."""
    folder.mkdir(parents=True, exist_ok=True)
    named = Named(network, list(inputs), **options).eval()
    arguments = tuple(inputs.values())
    torch.onnx.export(
        named,
        arguments,
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["y"],
        opset_version=17,
        dynamo=False,
    )
    with torch.no_grad():
        return named(*arguments).numpy()


def record(folder: Path, inputs: dict[str, torch.Tensor], output: Any, tolerance: float) -> None:
    """`tolerance` is a part of the largest output."""
    data = folder / "test_data_set_0"
    data.mkdir(exist_ok=True)
    for index, (name, value) in enumerate(inputs.items()):
        onnx.save_tensor(onnx.numpy_helper.from_array(value.numpy(), name), data / f"input_{index}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(output, "y"), data / "output_0.pb")
    (folder / "data.json").write_text(json.dumps({"rtol": tolerance, "atol": tolerance * float(np.abs(output).max())}))


def write_t5(folder: Path, name: str = "google/flan-t5-small") -> None:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    inputs = {"input_ids": ids, "decoder_input_ids": ids[:, :8].roll(1).index_fill(1, torch.tensor([0]), 0)}
    network = transformers.T5ForConditionalGeneration.from_pretrained(name)
    record(folder, inputs, export(network, inputs, folder, use_cache=False), 1e-4)


def write_whisper(folder: Path, name: str = "openai/whisper-tiny") -> None:
    seconds = np.arange(80_000) / 16_000
    chirp = 0.3 * np.sin(2 * np.pi * (200 + 150 * seconds) * seconds) * np.sin(3 * seconds) ** 2
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(
        chirp, sampling_rate=16_000, return_tensors="pt"
    )
    network = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    start = network.config.decoder_start_token_id
    ids = torch.tensor([[start, start + 1, 400, 264]])
    inputs = {
        "input_features": features.input_features,
        "decoder_input_ids": ids,
        "decoder_attention_mask": torch.ones_like(ids),
    }
    record(folder, inputs, export(network, inputs, folder, use_cache=False), 1e-3)


def write_quantized_minilm(folder: Path, name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    export(transformers.AutoModel.from_pretrained(name), inputs, folder)
    quantize_dynamic(folder / "model.onnx", folder / "model.onnx")
    feeds = {key: value.numpy() for key, value in inputs.items()}
    # Honest runs of a quantized model differ by whole steps.
    record(folder, inputs, onnxruntime.InferenceSession(folder / "model.onnx").run(None, feeds)[0], 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_t5(folder / "flan_t5_small")
    write_whisper(folder / "whisper_tiny")
    write_quantized_minilm(folder / "minilm_int8")


if __name__ == "__main__":
    main()
