"""Tiny random language models from onnxruntime-genai's builder give what ONNX Runtime gives, step by step."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import rushlight

VOCABULARY = 96
PROMPT = 7
STEPS = 8
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def qwen():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    text = SIZES | linear | {"linear_value_head_dim": 16, "head_dim": 32, "rope_parameters": rope}
    text["layer_types"] = ["linear_attention", "full_attention"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


NETWORKS = {
    "gemma2": lambda: transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SIZES, head_dim=16, sliding_window=4)),
    "lfm2": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"])
    ),
    "qwen3.5": qwen,
    "gpt-oss": lambda: transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**SIZES, head_dim=16, sliding_window=4, num_local_experts=4, num_experts_per_tok=2)
    ),
}


def add_four_bit_experts(path):
    """The builder quantizes gpt-oss from the tensors of its published checkpoint, which hold MXFP4 blocks of 32."""
    tensors = safetensors.torch.load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def build(name, precision, folder):
    torch.manual_seed(0)
    network = NETWORKS[name]()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))  # Fresh biases and scales are all 0 or 1.
    network.save_pretrained(folder / "source")
    if (name, precision) == ("gpt-oss", "int4"):
        add_four_bit_experts(folder / "source/model.safetensors")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder / "source")
    # Importing onnx first loads the environment's C++ library, and not the system's older one.
    builder = "import onnx, runpy; runpy.run_module('onnxruntime_genai.models.builder', run_name='__main__')"
    command = [sys.executable, "-c", builder, "-i", "source", "-o", "built", "-c", "cache"]
    command += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (path,) = (folder / "built").glob("*.onnx")
    return path


def first_state(session, batch):
    """No keys but for a sliding cache, which has a fixed size, and recurrent states of zeros."""
    width = 32 if any("recurrent" in value.name for value in session.get_inputs()) else 16
    sizes = {"batch_size": batch, "past_sequence_length": 0, "past_sliding_length": 6, "kv_cache_dim": width}
    return {
        value.name: np.zeros([sizes.get(size, size) for size in value.shape], np.float32)
        for value in session.get_inputs()
        if value.name.startswith("past")
    }


def generate(session, ids, lengths):
    """The logits of the real tokens of a prompt that is padded on the right, and then of each step."""
    state = first_state(session, len(ids))
    mask = np.arange(PROMPT) < lengths[:, None]
    tokens, places = ids[:, :PROMPT], np.tile(np.arange(PROMPT), (len(ids), 1))
    for step in range(STEPS + 1):
        feeds = state | {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}
        if any(value.name == "position_ids" for value in session.get_inputs()):
            feeds["position_ids"] = np.stack([places, places // 2, places % 3])
        outputs = dict(zip([value.name for value in session.get_outputs()], session.run(None, feeds), strict=True))
        yield outputs["logits"] if step else outputs["logits"][mask]
        state = {name: outputs["present." + name.split(".", 1)[1]] for name in state}
        tokens, places = ids[:, PROMPT + step, None], lengths[:, None] + step
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=True)


@pytest.mark.parametrize(("name", "precision"), [(name, "int4") for name in NETWORKS] + [("gpt-oss", "fp32")])
def test_a_built_model_generates_as_in_onnxruntime(name, precision, tmp_path):
    model = onnx.load(build(name, precision, tmp_path))
    # Otherwise ONNX Runtime rounds the activations to 8 bits, and is percents away from what the model says.
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    # With a sliding cache it takes no padding.
    slides = any("past_sliding_length" in value.shape for value in peer.get_inputs())
    batch = [PROMPT, PROMPT] if slides else [PROMPT, 2, 5]
    for level in (rushlight.GraphOptimizationLevel.ORT_DISABLE_ALL, rushlight.GraphOptimizationLevel.ORT_ENABLE_ALL):
        options = rushlight.SessionOptions()
        options.graph_optimization_level = level
        session = rushlight.InferenceSession(model, options)
        for lengths in map(np.array, ([PROMPT], batch)):
            ids = np.random.default_rng(0).integers(3, VOCABULARY, (len(lengths), PROMPT + STEPS + 1))
            for ours, theirs in zip(generate(session, ids, lengths), generate(peer, ids, lengths), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(), equal_nan=False)
