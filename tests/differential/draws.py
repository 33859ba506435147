"""Seeded single-node cases for each family of operators: shapes, types, attributes and opsets."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.reference

REALS = ["float32", "float32", "float64", "float16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


@dataclass
class Case:
    op: str
    opset: int
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    domain: str = ""


def make_model(case, constant_parameters):
    """With `constant_parameters`, all inputs but the first are initializers, which the fast plan packs."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)]
    given = {name: x for name, x in zip(names, case.inputs, strict=True) if name}
    feeds = {"x0": given["x0"]} if constant_parameters else given
    outputs = [f"y{i}" for i in range(case.outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(case.op, names, outputs, domain=case.domain, **case.attributes)],
        case.op,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(x, name) for name, x in given.items() if name not in feeds],
    )
    opsets = {"": 18} | {case.domain: case.opset}
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def longs(values):
    return np.array(values, np.int64)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return self.int(0, 1)

    def shape(self, least_rank=0, empty=True):
        return [self.pick(0 if empty else 2, 1, 1, 2, 2, 3, 3, 4, 5, 7) for _ in range(self.int(least_rank, 4))]

    def axis(self, rank, opset=11):
        return self.int(-rank if opset >= 11 else 0, rank - 1)

    def axes(self, rank, opset=11):
        chosen = self.rng.permutation(rank)[: self.int(1, rank)]
        return [int(axis) - (rank if opset >= 11 and self.flag() else 0) for axis in chosen]

    def broadcasting_to(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :]]

    def opset(self, op, least=7):
        versions = {s.since_version for s in onnx.defs.get_all_schemas_with_history() if s.name == op}
        return self.pick(*sorted({max(version, least) for version in versions}))

    def dtype(self, op, opset, index=0):
        allowed = onnx.defs.get_schema(op, opset).inputs[index].types
        spelled = {"float32": "float", "float64": "double"}
        return self.pick(*[t for t in [*REALS, *REALS, *INTEGERS, "bool"] if f"tensor({spelled.get(t, t)})" in allowed])

    def tensor(self, shape, dtype="float32", ties=False):
        if dtype.startswith("float") and not ties:
            return self.rng.standard_normal(shape).astype(dtype)
        return np.asarray(self.rng.integers(0 if dtype[0] in "ub" else -4, 2 if dtype == "bool" else 5, shape)).astype(
            dtype
        )

    def start(self, *ops, least_rank=0, least_opset=7, empty=True, ties=False):
        """A case with its first input."""
        op = self.pick(*ops)
        opset = self.opset(op, least_opset)
        x = self.tensor(self.shape(least_rank, empty), self.dtype(op, opset), ties)
        return Case(op, opset, [x]), x


def unary(d):
    names = "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Exp Expm1 Floor IsInf IsNaN Log Log1p Neg"
    more = "Not Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Relu Sigmoid"
    return d.start(*names.split(), *more.split())[0]


def activation(d):
    names = "Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink Softplus Softsign Swish ThresholdedRelu"
    case, x = d.start(*names.split(), "GeGLU", "SwiGLU")
    if case.op.endswith("GLU"):
        case.inputs.append(d.tensor(x.shape, str(x.dtype)))
    for name, attribute in onnx.defs.get_schema(case.op, case.opset).attributes.items():
        if d.flag():
            is_real = attribute.type == attribute.type.FLOAT
            case.attributes[name] = d.pick(0.25, 1.0, 2.0) if is_real else d.pick("none", "tanh")
    return case


def binary(d):
    names = "Add Sub Mul Div Mod Pow And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less"
    case, x = d.start(*names.split(), "LessOrEqual", "Max", "Min", "Sum", "PRelu", least_opset=8, ties=d.flag())
    other = d.tensor(d.broadcasting_to(list(x.shape)), str(x.dtype), ties=True)
    if case.op in ("Div", "Mod") and x.dtype.kind != "f":
        other = np.where(other == 0, 3, other).astype(x.dtype)
    if case.op == "Mod":
        case.attributes["fmod"] = 1 if x.dtype.kind == "f" and case.opset < 28 else d.flag()
    case.inputs.append(np.asarray(np.abs(other) if case.op == "Pow" else other))
    return case


def cast(d):
    case, x = d.start("Cast", ties=True)
    case.inputs = [np.asarray(np.abs(x)) if x.dtype.kind == "f" else x]
    case.attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(d.pick(*REALS, *INTEGERS, "bool")))
    return case


def reduction(d):
    case, x = d.start(*["Reduce" + kind for kind in "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp".split()])
    case.attributes["keepdims"] = d.flag()
    axes = d.axes(x.ndim, case.opset) if x.ndim and d.int(0, 3) else None
    if "axes" not in onnx.defs.get_schema(case.op, case.opset).attributes:
        case.inputs.append(None if axes is None else longs(axes))
        case.attributes["noop_with_empty_axes"] = d.flag()
    elif axes:
        case.attributes["axes"] = axes
    return case


def along_axis(d):
    ops = ("ArgMax", "ArgMin", "TopK", "CumSum", "Softmax", "LogSoftmax", "Hardmax", "Unique", "LpNormalization")
    case, x = d.start(*ops, "LogCumSumExp", least_rank=1, least_opset=11, empty=False, ties=True)
    axis = d.axis(x.ndim)
    case.attributes["axis"] = axis
    if case.op.startswith("Arg"):
        case.attributes |= {"keepdims": d.flag()} | ({"select_last_index": d.flag()} if case.opset >= 12 else {})
    elif case.op == "TopK":
        case.inputs.append(longs([d.int(0, x.shape[axis])]))
        case.attributes["largest"], case.outputs = d.flag(), 2
    elif case.op == "CumSum":
        case.inputs.append(longs(axis))
        case.attributes = {"exclusive": d.flag(), "reverse": d.flag()}
    elif case.op == "Unique":
        case.attributes, case.outputs = {"sorted": d.flag()} | d.pick({}, {"axis": axis}), 4
    return case


def movement(d):
    ops = ("Transpose", "Flatten", "Unsqueeze", "Concat", "Tile", "Expand", "Split", "Trilu", "Shape", "NonZero")
    case, x = d.start(*ops, least_rank=2, least_opset=13)
    axis = d.axis(x.ndim)
    if case.op == "Transpose":
        case.attributes["perm"] = d.rng.permutation(x.ndim).tolist()
    elif case.op in ("Flatten", "Concat"):
        case.attributes["axis"] = axis
        case.inputs += [np.delete(x, slice(1), axis)] * (case.op == "Concat")
    elif case.op == "Unsqueeze":
        case.inputs.append(longs(d.axes(x.ndim + 1)[:1]))
    elif case.op == "Tile":
        case.inputs.append(longs(d.ints(x.ndim, 0, 2)))
    elif case.op == "Expand":
        case.inputs.append(longs([2] + [d.pick(1, size) if size != 1 else 3 for size in x.shape]))
    elif case.op == "Split":
        first = d.int(0, x.shape[axis])
        case.inputs.append(longs([first, x.shape[axis] - first]))
        case.attributes["axis"], case.outputs = axis, 2
    elif case.op == "Trilu":
        case.inputs.append(longs(d.int(-6, 6)))
        case.attributes["upper"] = d.flag()
    elif case.op == "Shape" and case.opset >= 15:
        case.attributes = {"start": d.int(-5, 5), "end": d.int(-5, 5)}
    return case


def slicing(d):
    case, x = d.start("Slice", least_rank=1, least_opset=11)
    axes = d.axes(x.ndim)
    steps = [d.pick(1, 1, 2, 3, -1, -2) for _ in axes]
    case.inputs += [longs(d.ints(len(axes), -8, 8)), longs(d.ints(len(axes), -8, 8)), longs(axes), longs(steps)]
    return case


def padding(d):
    case, x = d.start("Pad", least_rank=1, least_opset=11, empty=False)
    mode = d.pick("constant", "reflect", "edge", "wrap" if case.opset >= 19 else "constant")
    pads = [d.int(-(size // 2) if mode == "constant" else 0, size - 1) for size in x.shape * 2]
    case.inputs += [longs(pads), d.tensor([], str(x.dtype))]
    case.attributes["mode"] = mode
    return case


def indexing(d):
    ops = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
    case, x = d.start(*ops, least_rank=1, least_opset=11, empty=False)
    axis = d.axis(x.ndim)
    size = x.shape[axis]
    if case.op.endswith("ND"):
        depth = d.int(1, x.ndim)
        indices = longs([[d.int(-n, n - 1) for n in x.shape[:depth]] for _ in range(3)])
        indices = indices.astype(d.pick("int32", "int64") if case.opset >= 29 else "int64")
        updated = [3, *x.shape[depth:]]
    else:
        case.attributes["axis"] = axis
        updated = d.shape() if case.op == "Gather" else [d.int(1, n) for n in x.shape]
        indices = np.asarray(d.rng.integers(-size, size, updated)).astype(d.pick("int32", "int64"))
    case.inputs.append(indices)
    if case.op.startswith("Scatter"):
        case.opset = max(case.opset, 18)
        means = ["mean"] * 4 if case.opset >= 29 and x.dtype != bool else []
        case.attributes["reduction"] = d.pick("add", "mul", "max", "min", *means)
        case.inputs.append(d.tensor(updated, str(x.dtype)))
    return case


def product(d):
    op = d.pick("MatMul", "Gemm", "Einsum")
    opset = d.opset(op, 11)
    dtype = d.dtype(op, opset)
    m, k, n = (d.pick(0, 1, 2, 3, 5, 17) for _ in range(3))
    if op == "Gemm":
        flips = {"transA": d.flag(), "transB": d.flag()}
        shapes = [[m, k][:: 1 - 2 * flips["transA"]], [k, n][:: 1 - 2 * flips["transB"]], d.broadcasting_to([m, n])]
        if opset >= 29:
            shapes[::2] = d.pick(shapes[::2], ([2, 3, *shapes[0]], d.broadcasting_to([3, m, n])), ([k], [n]))
        return Case(op, opset, [d.tensor(s, dtype) for s in shapes], flips | {"alpha": 2.0, "beta": d.pick(1.0, 3.0)})
    if op == "Einsum":
        equation = d.pick("bij,bjk->bik", "...ij,...jk", "bij,bjk->k", "bij,cjk->kcb")
        return Case(op, opset, [d.tensor([2, m, k], dtype), d.tensor([2, k, n], dtype)], {"equation": equation})
    shapes = [d.pick([k], [*d.broadcasting_to([2, 3]), m, k]), d.pick([k], [*d.broadcasting_to([2, 3]), k, n])]
    return Case(op, opset, [d.tensor(shape, dtype) for shape in shapes])


def grouped_product(d):
    rows, choices, depth, columns = (d.pick(0, 1, 2, 3, 5, 17) for _ in range(4))
    groups, transposed, dtype = d.int(1, 4), d.flag(), d.pick(*REALS)
    weights = d.tensor([groups, *[depth, columns][:: 1 - 2 * transposed]], dtype)
    indices = d.rng.integers(groups, size=[rows, choices]).astype(d.pick("int32", "int64"))
    inputs = [d.tensor([rows, depth], dtype), weights, indices, d.pick(None, d.tensor([groups, columns], dtype))]
    return Case("GroupedMatMul", 29, inputs, {"transB": transposed})


def packing(d):
    radix, group_size = d.pick((2 ** d.int(1, 8), 1), (3, 5), (3, 39), (5, 3), (255, 7), (2, 62), (d.int(2, 256), 2))
    attributes = {"bits": radix.bit_length() - 1} if group_size == 1 else {"radix": radix, "group_size": group_size}
    shape = d.shape(1)
    axis = attributes["axis"] = d.axis(len(shape))
    shape[axis] = d.int(0, 70)
    codes = d.rng.integers(radix, size=shape, dtype="uint8")
    word = d.pick(onnx.TensorProto.UINT8, onnx.TensorProto.UINT32)
    pack = Case("Pack", 29, [codes], attributes | {"output_type": word})
    if d.flag():
        return pack
    model, feeds = make_model(pack, False)
    (packed,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    return Case("Unpack", 29, [packed, longs(shape[axis])], attributes)


def rearranging(d):
    op = d.pick("SpaceToDepth", "BitShift", "MeanVarianceNormalization")
    if op == "SpaceToDepth":
        size = d.int(1, 3)
        x = d.tensor([d.int(1, 2), d.int(1, 3), size * d.int(1, 3), size * d.int(1, 3)])
        return Case(op, 28, [x], {"blocksize": size, "mode": d.pick("DCR", "CRD")})
    if op == "BitShift":
        dtype = d.pick(*INTEGERS)
        inputs = [d.rng.integers(*limits, [4, 5]).astype(dtype) for limits in ((-(2**63), 2**63), (-3, 70))]
        return Case(op, 28, inputs, {"direction": d.pick("LEFT", "RIGHT")})
    x = d.tensor(d.shape(1, empty=False), d.pick(*REALS))
    return Case(op, 29, [x], {"axes": d.axes(x.ndim), "epsilon": d.pick(1e-3, 0.5)})


def window(d, op, opset):
    """The spatial shape of an input, and the attributes of a window that fits it."""
    axes = d.pick(1, 2, 2, 3)
    known = onnx.defs.get_schema(op, opset).attributes
    kernel = d.ints(axes, 1, 3)
    attributes = {"kernel_shape": kernel, "strides": d.ints(axes, 1, 3)}
    if d.int(0, 3) == 0:
        attributes |= {
            "auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID"),
            "strides": [d.int(1, k) for k in kernel],
        }
    else:
        attributes["pads"] = [d.int(0, k - 1) for k in kernel * 2]
        attributes |= {"dilations": d.ints(axes, 1, 2)} if "dilations" in known else {}
        attributes |= {"ceil_mode": d.flag()} if "ceil_mode" in known else {}
    attributes |= {name: d.flag() for name in ("count_include_pad", "storage_order") if name in known}
    return d.ints(axes, 5, 8), attributes


def convolution(d):
    op = d.pick("Conv", "ConvTranspose", "ConvInteger")
    opset = d.opset(op, 11)
    spatial, attributes = window(d, op, opset)
    groups, inputs, outputs = d.ints(3, 1, 3)
    dtype = "uint8" if op == "ConvInteger" else "float32"
    channels = [groups * inputs, outputs] if op == "ConvTranspose" else [groups * outputs, inputs]
    x = d.tensor([d.int(1, 2), groups * inputs, *spatial], dtype)
    rest = [d.tensor([], dtype)] * 2 if op == "ConvInteger" else [d.tensor([groups * outputs])]
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [d.int(0, stride - 1) for stride in attributes["strides"]]
    return Case(
        op, opset, [x, d.tensor(channels + attributes["kernel_shape"], dtype), *rest], attributes | {"group": groups}
    )


def pool(d):
    op = d.pick("MaxPool", "AveragePool", "LpPool")
    opset = d.opset(op, 8)
    spatial, attributes = window(d, op, opset)
    x = d.tensor([d.int(1, 2), d.int(1, 3), *spatial], d.dtype(op, opset))
    return Case(op, opset, [x], attributes, d.int(1, 2) if op == "MaxPool" else 1)


def normalization(d):
    ops = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization", "LRN")
    case, x = d.start(*ops, least_rank=3, least_opset=15, empty=False)
    case.inputs = [x := x.astype("float32")]
    if case.op == "LRN":
        case.attributes = {"size": d.pick(1, 3, 5), "alpha": 0.5}
        return case
    case.attributes["epsilon"] = 0.01
    if case.op in ops[:2]:
        case.inputs += [np.abs(d.tensor([x.shape[1]])) for _ in range(4 if case.op == ops[0] else 2)]
    else:
        axis = case.attributes["axis"] = d.axis(x.ndim)
        case.inputs.append(d.tensor(x.shape[axis:]))
    return case


def resize(d):
    opset = d.pick(13, 18, 19)
    x = d.tensor([1, d.int(1, 2), d.int(1, 7), d.int(1, 7)])
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": d.pick("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": d.pick(*coordinates, "half_pixel_symmetric" if opset == 19 else "half_pixel"),
        "nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    if attributes["mode"] == "cubic":
        attributes |= {"exclude_outside": d.flag(), "cubic_coeff_a": d.pick(-0.5, -0.75)}
    if opset >= 18 and attributes["mode"] != "nearest":
        attributes["antialias"] = d.flag()
    if d.flag():
        scales = np.array([1, 1, d.pick(1, 1.5, 2, 3), d.pick(1.25, 2, 4)], np.float32)
        return Case("Resize", opset, [x, None, scales], attributes)
    return Case("Resize", opset, [x, None, None, longs([*x.shape[:2], d.int(2, 11), d.int(2, 11)])], attributes)


def sampling(d):
    if d.flag():
        axes = d.pick(2, 3)
        dtype = d.pick("float32", "float64")
        inputs = [d.tensor([2, 2, *d.ints(axes, 2, 5)], dtype), d.tensor([2, *d.ints(axes, 1, 3), axes], dtype)]
        modes = {"mode": d.pick("linear", "nearest", "cubic"), "padding_mode": d.pick("zeros", "border", "reflection")}
        return Case("GridSample", 20, inputs, modes | {"align_corners": d.flag()})
    corners = np.sort(d.rng.uniform(0, 9, [3, 2, 2]), axis=1).reshape(3, 4).astype("float32")
    attributes = {"mode": d.pick("avg", "max"), "sampling_ratio": d.int(0, 2), "output_height": 2, "output_width": 3}
    return Case("RoiAlign", d.pick(10, 16), [d.tensor([2, 2, 8, 7]), corners, longs([0, 1, 1])], attributes)


def recurrent(d):
    op, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.pick("forward", "reverse", "bidirectional")
    count = 2 if direction == "bidirectional" else 1
    steps, batch, width, hidden = d.ints(4, 1, 4)
    shapes = [
        [steps, batch, width],
        *([count, gates * hidden, n] for n in (width, hidden)),
        [count, 2 * gates * hidden],
    ]
    inputs = [d.tensor(shape) for shape in shapes]
    inputs += [d.pick(None, np.array(d.ints(batch, 1, steps), np.int32)), d.tensor([count, batch, hidden])]
    attributes = {"hidden_size": hidden, "direction": direction} | d.pick({}, {"clip": 0.7})
    if op == "LSTM":
        inputs += [d.tensor([count, batch, hidden]), d.pick(None, d.tensor([count, 3 * hidden]))]
        attributes["input_forget"] = d.flag()
    if op == "GRU":
        attributes["linear_before_reset"] = d.flag()
    return Case(op, d.pick(7, 14), inputs, attributes, 3 if op == "LSTM" else 2)


def quantization(d):
    dtype = d.pick("int8", "uint8")
    shape = d.shape(1)
    axis = d.axis(len(shape))
    parameters = d.pick([], [shape[axis]]) if shape[axis] > 1 else []
    scale = np.asarray(2.0 ** d.rng.integers(-6, 2, parameters), np.float32)
    op = d.pick("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger")
    if op == "MatMulInteger":
        return Case(op, 10, [d.tensor(s, dtype) for s in (shape, [shape[-1], 3], [], d.pick([], [3]))])
    if op == "DynamicQuantizeLinear":
        return Case(op, 11, [d.tensor(d.shape(empty=False))], outputs=3)
    x = d.tensor(shape, "float32" if op == "QuantizeLinear" else dtype, ties=True)
    return Case(op, d.opset(op, 13), [x, scale, d.tensor(parameters, dtype)], {"axis": axis})


def signal(d):
    parts = d.int(1, 2)
    x = d.tensor([d.int(1, 2), d.int(8, 20), parts])
    onesided = d.flag() if parts == 1 else 0
    if d.flag():
        return Case("STFT", 17, [x, longs(d.int(1, 4)), d.tensor([d.int(2, 8)])], {"onesided": onesided})
    attributes = {"onesided": onesided, "inverse": 0 if onesided else d.flag()}
    return Case("DFT", 20, [x, d.pick(None, longs(d.int(2, 24))), longs(1)], attributes)


def attention(d):
    batch, heads, queries, keys, past = d.ints(5, 1, 3)
    inputs = [d.tensor([batch, h, n, 4]) for h, n in ((heads * d.int(1, 2), queries), (heads, keys), (heads, keys))]
    inputs += [d.pick(None, d.tensor([queries, keys + past])), *(d.tensor([batch, heads, past, 4]) for _ in "kv")]
    return Case("Attention", d.pick(23, 24), inputs, {"is_causal": d.flag(), "softcap": d.pick(0.0, 2.0)}, 3)


def masked_attention(d):
    """With windows, caches of fixed size, and queries that see no key."""
    batch, heads, queries, keys = *d.ints(2, 1, 3), *d.ints(2, 1, 6)
    inputs = [d.tensor([batch, h, n, 4]) for h, n in ((heads * d.int(1, 2), queries), (heads, keys), (heads, keys))]
    past = d.pick(0, 0, 3)
    allowed = d.tensor([*d.pick([], [batch, 1]), queries, keys + past - d.flag() * (keys > 2)], "bool")
    inputs.append(d.pick(None, allowed, np.where(allowed, d.tensor(allowed.shape), np.float32("-inf"))))
    if past:
        inputs += [d.tensor([batch, heads, past, 4]) for _ in "kv"]
    elif d.flag():
        inputs += [None, None, longs(d.ints(batch, 0, keys))]
    attributes = {"is_causal": d.flag(), "qk_matmul_output_mode": d.pick(2, 3)}
    windows = d.pick({}, {"left_window_size": d.int(-1, 3), "right_window_size": d.int(-1, 2)})
    return Case("Attention", 25 if windows else 24, inputs, attributes | windows, d.pick(1, 4))


def linear_attention(d):
    batch, length, key_heads, factor, key_size, value_size = d.ints(6, 1, 3)
    query_heads, value_heads = d.pick((key_heads * factor, 0), (key_heads, key_heads * factor))
    states = value_heads or key_heads
    widths = (query_heads * key_size, key_heads * key_size, states * value_size)
    rule = d.pick("linear", "gated", "delta", "gated_delta")
    inputs = [d.tensor([batch, length, width]) for width in widths]
    inputs.append(d.pick(None, d.tensor([batch, states, key_size, value_size])))
    inputs.append(-np.abs(d.tensor([batch, length, states * d.pick(1, key_size)])) if "gated" in rule else None)
    inputs.append(np.abs(d.tensor([batch, length, d.pick(1, states)])) / 4 if "delta" in rule else None)
    heads = {"q_num_heads": query_heads, "kv_num_heads": key_heads, "v_num_heads": value_heads}
    return Case("LinearAttention", 29, inputs, heads | {"update_rule": rule}, d.int(2, 3))


def text(d):
    words = np.array([d.pick("a b", " a  b c ", "x,y,,z", "Monday", "one") for _ in range(d.int(1, 4))], object)
    return d.pick(
        Case("StringSplit", 20, [words], {"delimiter": d.pick("", ",", "a"), "maxsplit": d.int(1, 4)}, 2),
        Case("StringConcat", 20, [words, words[:1]]),
        Case("RegexFullMatch", 20, [words], {"pattern": d.pick("[a-z ]+", ".*,.*")}),
        Case("StringNormalizer", 10, [words], {"stopwords": ["monday"], "case_change_action": d.pick("UPPER", "NONE")}),
    )


def machine_learning(d):
    x = d.tensor([d.int(1, 5), 3], ties=d.flag())

    def numbers(count):
        return d.tensor([count]).tolist()

    transform = {"post_transform": d.pick("NONE", "SOFTMAX", "LOGISTIC")}
    linear = {"coefficients": numbers(9), "intercepts": numbers(3)} | transform
    svm = {
        "kernel_type": d.pick("RBF", "POLY", "SIGMOID"),
        "kernel_params": [0.5, 1.0, 2.0],
        "support_vectors": numbers(9),
    }
    modes = ["BRANCH_" + d.pick("LEQ", "LT", "GTE", "GT", "EQ", "NEQ") for _ in range(2)]
    tree = {
        "nodes_treeids": [0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2] * 2,
        "nodes_featureids": d.ints(6, 0, 2),
        "nodes_values": [float(v) for v in d.ints(6, -1, 1)],
        "nodes_modes": [modes[0], "LEAF", "LEAF", modes[1], "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0] * 2,
        "nodes_falsenodeids": [2, 0, 0] * 2,
    }

    def votes(prefix, targets):
        columns = {"treeids": [0, 0, 1, 1], "nodeids": [1, 2, 1, 2], "ids": d.ints(4, 0, targets - 1)}
        return {f"{prefix}_{key}": value for key, value in (columns | {"weights": np.abs(numbers(4)).tolist()}).items()}

    aggregate = {"n_targets": 2, "aggregate_function": d.pick("SUM", "AVERAGE", "MIN", "MAX")}
    three = {"classlabels_ints": [4, 5, 6]}
    op, attributes, outputs = d.pick(
        ("Scaler", {"offset": numbers(3), "scale": numbers(3)}, 1),
        ("Normalizer", {"norm": d.pick("MAX", "L1", "L2")}, 1),
        ("Binarizer", {"threshold": 1.0}, 1),
        ("Imputer", {"imputed_value_floats": numbers(3), "replaced_value_float": 1.0}, 1),
        ("LinearRegressor", linear | {"targets": 3}, 1),
        ("LinearClassifier", linear | three, 2),
        ("SVMRegressor", svm | {"coefficients": numbers(3), "rho": numbers(1), "n_supports": 3}, 1),
        (
            "SVMClassifier",
            svm | three | {"coefficients": numbers(6), "rho": numbers(3), "vectors_per_class": [1] * 3},
            2,
        ),
        ("TreeEnsembleRegressor", tree | votes("target", 2) | aggregate | {"base_values": numbers(2)}, 1),
        ("TreeEnsembleClassifier", tree | votes("class", 3) | transform | {"classlabels_int64s": [4, 5, 6]}, 2),
    )
    return Case(op, 3, [x], attributes, outputs, "ai.onnx.ml")


FAMILIES = [
    *(unary, activation, binary, cast, reduction, along_axis, movement, slicing, padding, indexing, product),
    *(convolution, pool, normalization, resize, sampling, recurrent, quantization, signal, attention, text),
    *(machine_learning, grouped_product, packing, rearranging, masked_attention, linear_attention),
]
