"""Single-node tokenizer models, with vocabularies trained on seeded text in many scripts."""

import json
import random
from typing import Any

import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

SCRIPTS = [(0x61, 0x7A)] * 6 + [(0x41, 0x5A), (0x30, 0x39), (0x21, 0x2F), (0xC0, 0xFF), (0x391, 0x3A1), (0x410, 0x44F)]
SCRIPTS += [(0x5D0, 0x5EA), (0x621, 0x63A), (0x905, 0x94D), (0xE01, 0xE3A), (0x3041, 0x3096), (0x4E00, 0x4E80)]
SCRIPTS += [(0xAC00, 0xAC80), (0x300, 0x310), (0x2010, 0x2027), (0x1F600, 0x1F640)]
GAPS = [" "] * 12 + ["", "  ", ", ", ". ", "\t", "\n", " \n ", "'s ", "'ll ", "\u00a0", "\u3000"]
SPECIAL = ["<|endoftext|>", "<|startoftext|>", "<s>", "</s>", "<pad>", "<unk>"]


def sentences(count: int, seed: int) -> list[str]:
    """Common words from a fixed list, and some new ones."""

    def word(rng: random.Random) -> str:
        low, high = rng.choice(SCRIPTS)
        return "".join(chr(rng.randint(low, high)) for _ in range(rng.randint(1, 8)))

    fixed, rng = random.Random(0), random.Random(seed)
    common = [word(fixed) for _ in range(2000)]
    return [
        "".join((rng.choice(common) if rng.random() < 0.8 else word(rng)) + rng.choice(GAPS) for _ in range(length))
        for length in (rng.randint(1, 30) for _ in range(count))
    ]


def byte_pair_tables(word_end: str) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    options: dict[str, Any] = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "end_of_word_suffix": word_end}
    tokenizer.train_from_iterator(
        sentences(3000, 0), trainers.BpeTrainer(vocab_size=8000, show_progress=False, **options)
    )
    tables = json.loads(tokenizer.to_str())["model"]
    for byte in alphabet:
        tables["vocab"].setdefault(byte + word_end, len(tables["vocab"]))
    merges = "\n".join(["#version: 0.2", *(" ".join(pair) for pair in tables["merges"])])
    return {"vocab": json.dumps(tables["vocab"]), "merges": merges}


def word_piece_tables() -> dict[str, Any]:
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=8000, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(sentences(3000, 0), trainer)
    return {"vocab_file": "\n".join(sorted(tokenizer.get_vocab())), "strip_accents": 1}


def tokenizer_model(op: str) -> onnx.ModelProto:
    """Its input is "text"."""
    is_bert = "Bert" in op
    tables = word_piece_tables() if is_bert else byte_pair_tables("</w>" if op == "CLIPTokenizer" else "")
    outputs = ["ids", "second", "third"][: 3 if is_bert else 2]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, ["text"], outputs, domain="ai.onnx.contrib", **tables)],
        op,
        [onnx.helper.make_tensor_value_info("text", onnx.TensorProto.STRING, [None])],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None) for name in outputs],
    )
    imports = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("ai.onnx.contrib", 1)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
