"""Seeded single-node cases for the com.microsoft operators."""

import numpy as np
from draws import Case


def case(op, inputs, attributes=None, outputs=1):
    return Case(op, 1, inputs, attributes or {}, outputs, "com.microsoft")


def ids(d, shape, limit):
    return d.rng.integers(0, limit, shape).astype("int32")


def microsoft_fused(d):
    x, vector = d.tensor([2, d.int(1, 3), 8]), d.tensor([8])
    square = d.tensor([3, 3, 3])
    flips = {name: d.flag() for name in ("transA", "transB", "transBatchA", "transBatchB")}
    activation = d.pick(("Relu", [0.0]), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]))
    conv = {"activation": activation[0], "activation_params": activation[1], "pads": [1, 1, 1, 1]}
    tables = [d.tensor([5, 8]) for _ in range(3)]
    mask = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
    return d.pick(
        case(d.pick("BiasGelu", "FastGelu"), [x, vector]),
        case("QuickGelu", [x], {"alpha": 1.5}),
        case("FusedMatMul", [square, d.tensor([3, 3, 3])], flips | {"alpha": 0.5}),
        case("FusedGemm", [x[0], d.tensor([8, 8]), vector], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        case("FusedConv", [d.tensor([1, 2, 5, 5]), d.tensor([8, 2, 3, 3]), vector], conv),
        case("SkipLayerNormalization", [x, d.tensor(x.shape), vector, d.pick(None, vector), d.pick(None, vector)]),
        case("SkipSimplifiedLayerNormalization", [x, d.tensor(x.shape), vector, d.pick(None, vector)]),
        case("EmbedLayerNormalization", [ids(d, [2, 3], 5), ids(d, [2, 3], 5), *tables, vector, vector, mask], {}, 2),
    )


def microsoft_attention(d):
    length, past = d.int(1, 4), d.int(1, 3)
    total = length + past
    x, causal = d.tensor([2, length, 8]), {"num_heads": 2, "unidirectional": d.flag()}
    ends = np.array([total, total - 1], np.int32)
    mask = d.pick(None, ends, (np.arange(total) < ends[:, None]).astype("int32"))
    extra = d.pick(None, d.tensor([2, 2, length, total]))
    others = [d.tensor(x.shape), d.tensor(x.shape), d.pick(None, d.tensor([24]))]
    caches = [d.tensor([9, 2]), d.tensor([9, 2])]
    positions = d.pick(np.array([2]), ids(d, [2, length], 9).astype("int64"))
    return d.pick(
        case("Attention", [x, d.tensor([8, 24]) / 3, d.tensor([24]), mask, d.tensor([2, 2, 2, past, 4])], causal, 2),
        case("MultiHeadAttention", [x, *others, mask, extra, *(d.tensor([2, 2, past, 4]) for _ in "kv")], causal, 3),
        case("RotaryEmbedding", [x, positions, *caches], {"interleaved": d.flag()}),
    )


def group_query_attention(d):
    batch, length, past = d.pick((2, 3, 0), (2, 1, 4), (1, 2, 3))
    total = length + past
    lasts = np.array([total - 1, total - 1 - (past > 0)][:batch], np.int32)
    separate = [d.tensor([batch, length, heads * 16]) for heads in (4, 2, 2)]
    inputs = d.pick(separate, [np.concatenate(separate, 2), None, None])
    inputs += [*(d.tensor([batch, 2, past, 16]) if past else None for _ in "kv"), lasts, np.array(total, np.int32)]
    inputs += [d.tensor([9, 8]), d.tensor([9, 8]), None, None, d.pick(None, d.tensor([4]))]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": d.flag(), "rotary_interleaved": d.flag()}
    attributes |= {"local_window_size": d.pick(-1, 2), "softcap": d.pick(0.0, 2.0), "smooth_softmax": d.flag()}
    return case("GroupQueryAttention", inputs, attributes, 3)


def microsoft_quantized(d):
    dtype = d.pick("uint8", "int8")

    def quantized(shape, dtype=dtype):
        # Scales that are not round keep the results away from ties.
        return [d.tensor(shape, dtype), np.array(d.rng.uniform(0.1, 0.3), np.float32), d.tensor([], dtype)]

    a, b, y = quantized([2, 6]), quantized([2, 6]), quantized([])[1:]
    left, right = quantized([3, 6], "uint8"), quantized([6, 4])
    image = quantized([1, 3, 4, 4])
    pool = {"kernel_shape": [2, 2], "channels_last": d.flag()}
    return d.pick(
        case(d.pick("QLinearAdd", "QLinearMul"), a + b + y),
        case(d.pick("QLinearSigmoid", "QLinearLeakyRelu"), a + y),
        # ONNX Runtime cuts the reciprocal of this scale to an integer.
        case("QLinearSoftmax", [*a, np.array(1 / 256, np.float32), y[1]], {"opset": 13, "axis": 1}),
        case("QLinearAveragePool", image + y, pool),
        case("QLinearGlobalAveragePool", image + y, {"channels_last": d.flag()}),
        case("NhwcMaxPool", image[:1], {"kernel_shape": [2, 2]}),
        case("QLinearConv", image + quantized([2, 4, 2, 2]) + y, {"channels_last": 1}),
        case("QLinearWhere", [d.tensor([2, 6], "bool"), *a, *b, *y]),
        case("QGemm", [*left, *right, ids(d, [4], 9), *d.pick([], quantized([], "uint8")[1:])], {"alpha": 0.7}),
        case("DynamicQuantizeMatMul", [d.tensor([3, 6]), *right, d.tensor([4])]),
        case("MatMulIntegerToFloat", [left[0], right[0], left[1], right[1], left[2], right[2], d.tensor([4])]),
    )


def quantized_transformer(d):
    def scale():
        return np.array(d.rng.uniform(0.05, 0.1), np.float32)

    def zero_point():
        return d.tensor([], "uint8")

    mask = d.pick(None, np.array([[1, 1, 1], [1, 1, 0]], np.int32))
    if d.flag():
        dtype = d.pick("uint8", "int8")
        inputs = [d.tensor([2, 3, 8], "uint8"), d.tensor([8, 24], dtype), d.tensor([24]), scale(), scale(), mask]
        inputs += [zero_point(), d.tensor([], dtype)]
        return case("QAttention", inputs, {"num_heads": 2, "unidirectional": d.flag()})
    tables = [d.tensor(shape, "uint8") for shape in ([5, 8], [5, 8], [5, 8], [8], [8])]
    inputs = [ids(d, [2, 3], 5), ids(d, [2, 3], 5), *tables, mask, *(scale() for _ in tables)]
    return case("QEmbedLayerNormalization", inputs + [zero_point() for _ in tables], {}, 2)


def blockwise(d):
    bits, block, columns = d.pick(2, 4, 4, 8), d.pick(16, 32, 256), d.pick(3, 16, 70)
    depth = d.pick(block, 3 * block, 5 * block + 8)
    blocks = -(-depth // block)

    def codes(*shape):
        return d.rng.integers(0, 256, shape).astype("uint8")

    scales = d.tensor([columns, blocks]) / 2**bits / 4
    zero_points = d.pick(None, codes(columns, -(-blocks * bits // 8)))
    attributes = {"bits": bits, "block_size": block}
    if d.int(0, 4) == 0:
        inputs = [d.tensor([2, 48]), codes(columns * 24), d.tensor([-(-columns * 48 // block)])]
        return case("MatMulBnb4", inputs, {"K": 48, "N": columns, "block_size": block, "quant_type": d.flag()})
    if d.flag():
        data = codes(columns, blocks * block * bits // 8)
        return case("GatherBlockQuantized", [data, ids(d, [2, 3], columns), scales, zero_points], attributes)
    inputs = [d.tensor([d.int(1, 9), depth]), codes(columns, blocks, block * bits // 8), scales, zero_points]
    return case(
        "MatMulNBits", [*inputs, None, d.pick(None, d.tensor([columns]))], attributes | {"K": depth, "N": columns}
    )


def tokenizer(d):
    words = np.array([d.pick("a bc  def", "é;ü ñandú;", "one", " x") for _ in range(d.int(1, 3))], object)
    how = d.pick({"separators": [" ", ";"]}, {"separators": [""]}, {"tokenexp": "[a-zé]+"})
    least = 1 if how.get("separators") == [""] else d.int(1, 2)
    return case("Tokenizer", [words], how | {"mark": d.flag(), "mincharnum": least, "pad_value": "#"})


FAMILIES = [
    microsoft_fused,
    microsoft_attention,
    group_query_attention,
    microsoft_quantized,
    quantized_transformer,
    blockwise,
    tokenizer,
]
