"""Each graph goes through ONNX's checker, and through ONNX Runtime on other inputs than it was traced with."""

import io
import json

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest
import tokenizers
import torch
import torchvision
import transformers
from PIL import Image

import rushlight
from examples.export_language_model import export
from rushlight.trace import Step, Tracer, cat, where

RANDOM = np.random.default_rng(0)
TEXTS = ["The café is open, isn't it?", "", "Numbers like 42 and  spaces."]


def results_of(model, **feeds):
    content = model.read_bytes() if hasattr(model, "read_bytes") else model.model().to_bytes()
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    ours = rushlight.InferenceSession(content).run(None, feeds)
    for a, b in zip(ours, onnxruntime.InferenceSession(content, options).run(None, feeds), strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4) if a.dtype.kind == "f" else np.testing.assert_array_equal(a, b)
    return ours


def matrix(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


# Each reads the same for a torch tensor and a traced value.
EXPRESSIONS = [
    lambda x: (1 - x * 2 / 3) ** 2 % 0.7 + abs(-x),
    lambda x: x @ x.transpose(0, 1),
    lambda x: ((x > 0) & ~(x >= 1) | (x < -1)) ^ (x <= 0.5),
    lambda x: x[1:, None, ..., -1],
    lambda x: x[0][[2, 0]],
    lambda x: x[: x.size(0) - 1, ::2],
    lambda x: x.reshape(x.size(1), -1).unsqueeze(1).repeat(2, 1, 3).squeeze(1),
    lambda x: x[None].expand(2, -1, -1).permute([2, 0, 1]),
    lambda x: x.masked_fill(x < 0, -9).softmax(0).cumsum(1).argmax(0),
    lambda x: (x > 1).any(0) != (x < 1).all(0),
    lambda x: x.to(torch.int32).to(torch.float64).sum(1) + x.mean().to(torch.float64),
]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_spelling_means_what_it_does_in_torch(expression, opset):
    tracer = Tracer(opset, verify=True)
    tracer.output("y", expression(tracer.input("x", matrix(2, 3))))
    x = matrix(5, 4)
    np.testing.assert_allclose(results_of(tracer, x=x)[0], expression(torch.tensor(x)), atol=1e-5, strict=True)


@pytest.mark.parametrize("example", [matrix(2, 3), None])
def test_control_flow_functions_and_calls(parse, example):
    old = parse("g (float[N,M] x) => (float[N,M,1] y) { t = Relu (x)  y = Unsqueeze <axes = [2]> (t) }", 11)
    tracer = Tracer()
    x = tracer.input("x", example, dtype=np.float32, shape=["rows", None])
    halve = tracer.function("Halve", lambda a: a / 2)
    shrunk, steps = tracer.loop(9, x, lambda i, s: Step(halve(s), i, (abs(s) > 1).any()))
    total, running = tracer.scan(tracer.zeros([x.size(1)]), shrunk, lambda t, row: Step(t + row, t))
    chosen = tracer.branch(x.size(0) > 2, lambda: tracer.call(old, running).squeeze(2), lambda: where(x > 0, x, 0))
    tracer.output("steps", steps)
    tracer.output("y", cat([chosen, total[None]]))
    x = np.array([[8, -1], [2, 3], [0, 1]], np.float32)
    steps, y = results_of(tracer, x=x)
    assert steps.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(16 * y, [[0, 0], [8, 0], [10, 2], [10, 3]])


def test_operators_by_name_with_tables_and_strings():
    tracer = Tracer()
    words = tracer.input("words", ["a"]) + "!"
    ids = tracer.op("ai.onnx.ml:LabelEncoder", words, map={"a!": 1.5, "b!": 2.5}, default_float=-1)
    values, indices = tracer.op("TopK", ids, [1], largest=False)
    tracer.output("word", words[indices])
    tracer.output("value", values)
    assert [y.tolist() for y in results_of(tracer, words=np.array(["b", "c"], object))] == [["c!"], [-1]]


@pytest.mark.parametrize("size", [(300, 500), (643, 411)])
def test_a_wrapped_classifier_agrees_with_torchvision(program, tmp_path, size):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 224), torch.nn.Flatten())
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), tmp_path / "m.onnx", opset_version=13, dynamo=False)
    (tmp_path / "labels.txt").write_bytes("\ufeffa\r\nb\r\nc\r\nd\r\ne\r\né\r\n".encode())
    program("wrap", "m.onnx", "--pre", "imagenet", "--post", "topk", "--labels", "labels.txt", "-o", "w.onnx")
    image = Image.fromarray(RANDOM.integers(256, size=(40, 40, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)
    image.save(file := io.BytesIO(), "PNG")
    labels, probabilities, _ = results_of(tmp_path / "w.onnx", image=np.frombuffer(file.getvalue(), np.uint8))
    prepared = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()(image)
    expected, indices = network(prepared[None]).softmax(1).topk(5)
    np.testing.assert_allclose(probabilities, expected.detach(), atol=2e-3)
    assert labels[0].tolist() == ["abcdeé"[index] for index in indices[0]]


def trained(kind):
    if kind == "gpt2":
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(TEXTS * 3, vocab_size=300, special_tokens=["<|endoftext|>"])
        return tokenizer
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator(TEXTS * 3, vocab_size=80)
    return tokenizers.BertWordPieceTokenizer(tokenizer.get_vocab())


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_wrapped_tokenizer_agrees_with_hugging_face(parse, program, tmp_path, kind, one_file):
    tokenizer = trained(kind)
    tokenizer.save(str(tmp_path / "tokenizer.json")) if one_file else tokenizer.save_model(str(tmp_path))
    source = """g (int32[N,T] attention_mask, int64[N,T] input_ids) => (int64[N,T] ids, int32[N,T] mask) {
      ids = Identity (input_ids)  mask = Identity (attention_mask) }"""
    onnx.save(parse(source), tmp_path / "m.onnx")
    program("wrap", "m.onnx", "--pre", kind, "--vocab", ".", "-o", "w.onnx")
    feeds = {"text": np.array(TEXTS, object)}
    # Only GPT-2's kind also runs in onnxruntime-extensions.
    if kind == "gpt2":
        ids, mask = results_of(tmp_path / "w.onnx", **feeds)
    else:
        onnx.checker.check_model(tmp_path / "w.onnx", full_check=True)
        ids, mask = rushlight.InferenceSession(tmp_path / "w.onnx").run(None, feeds)
    assert [row[kept == 1].tolist() for row, kept in zip(ids, mask, strict=True)] == [
        tokenizer.encode(text).ids for text in TEXTS
    ]


def test_the_generating_example_agrees_with_transformers(program, tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained("gpt2")._tokenizer)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)).eval()
    with torch.no_grad():
        network.lm_head.weight[95:257] = 0  # Bytes that are not text by themselves.
    for part in (tokenizer, network):
        part.save_pretrained(tmp_path / "source")
    export(str(tmp_path / "source"), tmp_path)
    program(tmp_path, "whole.onnx", name="example_generate")
    tokens = network.generate(tokenizer(TEXTS[0], return_tensors="pt").input_ids, max_new_tokens=9, do_sample=False)
    expected = tokenizer.decode(tokens[0], skip_special_tokens=True)
    assert results_of(tmp_path / "whole.onnx", prompt=np.array(TEXTS[0], object), new_tokens=np.array(9)) == [expected]
    assert expected in program("run", "whole.onnx", "-i", f"prompt={json.dumps(TEXTS[0])}", "-i", "new_tokens=9")
