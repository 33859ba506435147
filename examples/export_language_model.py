"""Exports a GPT-2 from Hugging Face for generate.cpp: export_language_model.py distilbert/distilgpt2 FOLDER"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: torch.Tensor) -> Any:
        mask = torch.ones_like(input_ids)
        return self.network(input_ids=input_ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits


def export(name: str, folder: Path) -> None:
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    torch.onnx.export(
        Logits(transformers.AutoModelForCausalLM.from_pretrained(name)).eval(),
        (torch.tensor([[1, 2, 3]]),),
        folder / "model.onnx",
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_axes={"input_ids": {1: "tokens"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
