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


def group_query_caches(d):
    """A borrowed cache, a sliding one, and attention in both directions."""
    batch, length = d.pick((2, 1), (1, 3), (1, 6))
    kind, total = d.pick("borrowed", "sliding", "both ways"), length + d.int(1, 9)
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": d.flag(), "causal": int(kind != "both ways")}
    kept = total if kind == "borrowed" else total - length
    if kind == "sliding":
        # The rows of a cache beyond its last key are unspecified, so it is full.
        kept = min(d.int(1, 4), total - 1)
        attributes |= {"local_window_size": kept, "sliding_window_cache": 1}
    added = [d.tensor([batch, 0 if kind == "borrowed" else length, 32]) for _ in "kv"]
    lasts = np.array([total - 1, total - 2][:batch], np.int32)
    inputs = [d.tensor([batch, length, 64]), *added, *(d.tensor([batch, 2, kept, 16]) for _ in "kv")]
    inputs += [lasts, np.array(total, np.int32), d.tensor([16, 8]), d.tensor([16, 8]), None]
    inputs += [d.pick(None, d.tensor([d.pick(1, batch), d.pick(1, 4), length, total]))]
    return case("GroupQueryAttention", inputs, attributes, 1 if kind == "borrowed" else 3)


def hybrid_layers(d):
    length, taps, dilation = d.int(1, 5), d.int(1, 4), d.int(1, 2)
    x = d.tensor([2, length, 16])
    conv = [d.tensor([2, 3, length]), d.tensor([3, 1, taps]), d.pick(None, d.tensor([3]))]
    conv += [d.pick(None, d.tensor([2, 3, (taps - 1) * dilation]))]
    gate = [x * 20, d.tensor([16]), d.tensor([16]), d.tensor(x.shape)]
    norm = d.pick({}, {"activation": "sigmoid", "epsilon": 0.5})
    rotary = [x, ids(d, [3, 2, length], 9).astype("int64"), d.tensor([9, 4]), d.tensor([9, 4])]
    sections = {"mrope_section": d.pick([2, 1, 1], [1, 3, 0], [0, 2, 2]), "mrope_layout": d.flag(), "num_heads": 2}
    return d.pick(
        case("CausalConvWithState", conv, {"activation": d.pick("none", "silu"), "dilation": dilation}, 2),
        case("LinearAttentionGate", gate, {}, 2),
        case("GatedRMSNorm", [x / d.pick(1, 300), d.tensor([d.pick(4, 16)]), d.tensor(x.shape)], norm),
        case("GatedAdd", [x, d.tensor(x.shape), d.tensor([2, length, 1])]),
        case("MRotaryEmbedding", rotary, sections | {"interleaved": d.flag(), "scale": d.pick(1.0, 0.5)}),
    )


def linear_attention(d):
    readers, keys, states = d.pick((2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 1, 2))
    length, rule = d.int(1, 5), d.pick("linear", "gated", "delta", "gated_delta")
    inputs = [d.tensor([2, length, width]) / 2 for width in (readers * 4, keys * 4, states * 3)]
    inputs += [d.pick(None, d.tensor([2, states, 4, 3]))]
    inputs += [-abs(d.tensor([2, length, states * d.pick(1, 4)])) if "gated" in rule else None]
    inputs += [abs(d.tensor([2, length, d.pick(1, states)])) if "delta" in rule else None]
    attributes = {"q_num_heads": readers, "kv_num_heads": states, "update_rule": rule, "scale": d.pick(0.0, 1.0)}
    return case("LinearAttention", inputs, attributes, 2)


def experts(d):
    activation = d.pick("swiglu", "swiglu", "relu", "gelu", "silu", "identity")
    attributes = {"activation_type": activation, "k": d.int(1, 3), "normalize_routing_weights": d.flag()}
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1} | d.pick(
            {}, {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.7}
        )
    sizes = [(128 if activation == "swiglu" else 64, 32), (32, 64)]
    inputs = [d.tensor([2, 3, 32]), d.tensor([6, 4])]
    if d.flag():
        for outputs, depth in sizes:
            inputs += [d.tensor([4, outputs, depth]) / 6, d.pick(None, d.tensor([4, outputs]))]
        return case("MoE", inputs, attributes)
    # With blocks of 8-bit weights, ONNX Runtime always rounds the activations.
    bits, block = d.pick((4, 0), (8, 0), (4, 16), (2, 16))
    zero_points = []
    for outputs, depth in sizes:
        scales = [4, outputs, depth // block] if block else [4, outputs]
        inputs += [ids(d, [4, outputs, depth * bits // 8], 256).astype("uint8"), d.tensor(scales) / 2**bits / 2]
        inputs += [d.pick(None, d.tensor([4, outputs]))]
        zero_points += [ids(d, [*scales[:-1], -(-scales[-1] * bits // 8)], 256).astype("uint8")]
    inputs += [None] * 3 + d.pick([None, None], zero_points) + [None, d.pick(None, abs(d.tensor([6, 4])))]
    return case("QMoE", inputs, attributes | {"expert_weight_bits": bits} | ({"block_size": block} if block else {}))


def microsoft_exported(d):
    real = d.pick("float32", "float64")
    words = np.array(["", "a", "ab", "abc", "abcd", "größer als acht"], object).reshape(2, 3)
    hashed = d.pick(words, d.tensor([2, 3], d.pick("int32", "uint32", "int64", "float32", "float64")))
    sampling = {"mode": d.pick("bilinear", "nearest", "bicubic"), "padding_mode": d.pick("zeros", "reflection")}
    return d.pick(
        case("CDist", [d.tensor([3, 5], real), d.tensor([4, 5], real)], {"metric": d.pick("euclidean", "sqeuclidean")}),
        case("MurmurHash3", [hashed], {"positive": d.flag(), "seed": d.int(0, 99)}),
        case("GridSample", [d.tensor([1, 2, 4, 5]), d.tensor([1, 3, 3, 2])], sampling | {"align_corners": d.flag()}),
        case("Trilu", [d.tensor([2, 3, 4], real), d.pick(None, np.array(d.int(-2, 2)))], {"upper": d.flag()}),
        case("Inverse", [d.tensor([2, 3, 3], real) + 4 * np.eye(3, dtype=real)]),
    )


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
    group_query_caches,
    hybrid_layers,
    linear_attention,
    experts,
    microsoft_exported,
    microsoft_quantized,
    quantized_transformer,
    blockwise,
    tokenizer,
]
