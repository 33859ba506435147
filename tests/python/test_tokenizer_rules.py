"""A wrapped tokenizer gives the ids that Hugging Face's tokenizers gives, or is refused."""

import json
import random

import numpy as np
import onnx
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import rushlight
from models.text_models import sentences

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<s>", "</s>", "[UNK]", AddedToken("<mask>", lstrip=True, special=True)]
ADDED = [AddedToken("Zed", single_word=True), AddedToken("<r>", rstrip=True, normalized=False), "ÉCO", "  "]
PARTS = ["<mask>", "<s>", "Zed", "zed", "<r>", "éco", "ÉCO", " ", "  ", "\n", "\r\n", "\x85", "\x04", "'S", "'ll",
         "İ", "ΟΣ", "ﬁ", "e\u0301", "½", "2027", "12345", "中国", "한글", "🙂", "--", "_", "a" * 101]  # fmt: skip
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTES_UNSPLIT = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
MARKERS = processors.TemplateProcessing("<s> $A </s> </s>", special_tokens=[("<s>", 0), ("</s>", 1)])


def in_turn(*steps):
    return pre_tokenizers.Sequence(list(steps))


# The step, the normalizer, the pre-tokenizer and the post-processor.
RULES = {
    "gpt2": ("gpt2", None, BYTES, processors.ByteLevel()),
    "roberta": ("gpt2", None, pre_tokenizers.ByteLevel(), processors.RobertaProcessing(("</s>", 1), ("<s>", 0))),
    "smollm": ("gpt2", None, in_turn(pre_tokenizers.Digits(individual_digits=True), BYTES), None),
    "llama": (
        "gpt2",
        normalizers.NFC(),
        in_turn(pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), BYTES_UNSPLIT),
        processors.Sequence([processors.ByteLevel(), MARKERS]),
    ),
    "bert": ("bert", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer(), MARKERS),
    "cased": ("bert", normalizers.BertNormalizer(lowercase=False), pre_tokenizers.Whitespace(), None),
    "cleaned": (
        "bert",
        normalizers.Sequence(
            [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase(), normalizers.Strip()]
            + [normalizers.Replace(Regex("-+"), " "), normalizers.Replace("a.", "b"), normalizers.Prepend("x")]
        ),
        in_turn(pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Digits()),
        processors.BertProcessing(("</s>", 1), ("<s>", 0)),
    ),
} | {
    f"{behavior} {invert}": (
        "gpt2",
        None,
        in_turn(pre_tokenizers.Split(Regex("[ e]"), behavior, invert), BYTES_UNSPLIT),
        None,
    )
    for behavior in ("removed", "merged_with_previous", "merged_with_next", "contiguous")
    for invert in (False, True)
}


def texts(count, seed):
    draw = random.Random(seed)
    return sentences(count, seed) + ["".join(draw.choices(PARTS, k=draw.randrange(9))) for _ in range(count)]


def trained(name):
    step, *rules = RULES[name]
    tokenizer = Tokenizer(models.BPE(ignore_merges=name == "llama") if step == "gpt2" else models.WordPiece())
    for key, rule in zip(("normalizer", "pre_tokenizer", "post_processor"), rules, strict=True):
        if rule is not None:
            setattr(tokenizer, key, rule)
    trainer = trainers.BpeTrainer if step == "gpt2" else trainers.WordPieceTrainer
    corpus = [text.replace("\x04", "") for text in texts(300, 1)]  # A byte that the vocabulary lacks.
    tokenizer.train_from_iterator(corpus, trainer(vocab_size=2000, special_tokens=SPECIAL, show_progress=False))
    tokenizer.add_tokens(ADDED[:3] if name == "cleaned" else ADDED)
    return step, tokenizer


@pytest.fixture
def wrap(parse, program, tmp_path):
    def wrap(step, rules, status=0):
        (tmp_path / "tokenizer.json").write_text(rules)
        source = """g (int64[N,T] input_ids, int64[N,T] attention_mask) => (int64[N,T] ids, int64[N,T] mask) {
          ids = Identity (input_ids)  mask = Identity (attention_mask) }"""
        onnx.save(parse(source), tmp_path / "m.onnx")
        return program("wrap", "m.onnx", "--pre", step, "--vocab", ".", "-o", "w.onnx", status=status)

    return wrap


@pytest.mark.parametrize("name", RULES)
def test_the_ids_are_the_tokenizers_own(wrap, tmp_path, name):
    step, tokenizer = trained(name)
    wrap(step, tokenizer.to_str())
    unseen = texts(500, 2)
    ids, mask = rushlight.InferenceSession(tmp_path / "w.onnx").run(None, {"text": np.array(unseen, object)})
    for text, row, kept in zip(unseen, ids, mask, strict=True):
        assert row[kept == 1].tolist() == tokenizer.encode(text).ids, repr(text)


@pytest.mark.parametrize(
    ("key", "change", "named"),
    [
        ("normalizer", {"type": "Nmt"}, "Nmt"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("model", {"byte_fallback": True}, "byte_fallback"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"type": "WordLevel"}, "WordLevel"),
    ],
)
def test_a_feature_that_is_not_followed_is_named(wrap, tmp_path, key, change, named):
    rules = json.loads(trained("gpt2")[1].to_str())
    rules[key] = (rules[key] or {}) | change
    assert named in wrap("gpt2", json.dumps(rules), status=2)
    assert not (tmp_path / "w.onnx").exists()
