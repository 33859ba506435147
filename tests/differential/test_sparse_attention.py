"""SparseAttention beside ONNX Runtime, which runs it only with the past and the present bound to one buffer."""

import numpy as np
import onnxruntime
import pytest
from draws import Case, Draw, make_model

import rushlight

DOMAIN = "com.microsoft"
BLOCK, BLOCKS, SIZE = 16, 5, 16


def random_layouts(d, count):
    """Compressed rows of lower triangles in which each block sees itself."""
    masks = [np.tril(d.tensor([BLOCKS, BLOCKS], "bool")) | np.eye(BLOCKS, dtype=bool) for _ in range(count)]
    rows = [np.cumsum([0, *mask.sum(1)]) for mask in masks]
    most = max(mask.sum() for mask in masks)
    columns = [np.pad(mask.nonzero()[1], (0, most - mask.sum()), constant_values=-1) for mask in masks]
    return np.array(rows, np.int32), np.array(columns, np.int32)


def run_in_place(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("seed", range(20))
def test_a_prompt_or_a_step_matches(seed):
    d = Draw(seed)
    batch, key_heads, heads, total = d.int(1, 2), d.int(1, 2), 4, d.int(2, BLOCK * BLOCKS)
    length = d.pick(1, total)
    ends = [total, total if length > 1 else d.int(1, total)][:batch]
    inputs = [d.tensor([batch, length, count * SIZE]) for count in (heads, key_heads, key_heads)]
    if d.flag():
        inputs = [np.concatenate(inputs, 2), None, None]
    is_past = np.arange(BLOCK * BLOCKS)[:, None] < np.reshape(ends, [-1, 1, 1, 1]) - length
    inputs += [d.tensor([batch, key_heads, BLOCK * BLOCKS, SIZE]) * is_past for _ in "kv"]
    inputs += [*random_layouts(d, d.pick(1, 2, 4)), np.array(total, np.int32), np.array(ends, np.int32)]
    rotates = d.flag()
    angles = d.tensor([BLOCK * BLOCKS, SIZE // 2])
    inputs += [np.cos(angles), np.sin(angles)] * rotates
    attributes = {"num_heads": heads, "kv_num_heads": key_heads, "sparse_block_size": BLOCK, "do_rotary": rotates}
    attributes |= {"scale": d.pick(0.0, 0.3), "rotary_interleaved": d.flag()}
    model, feeds = make_model(Case("SparseAttention", 1, inputs, attributes, 3, DOMAIN), False)
    outputs = rushlight.InferenceSession(model).run(None, feeds)
    # ONNX Runtime is asked about one sequence at a time: in a batch, its result for a shorter one is not the same.
    for item, end in enumerate(ends):
        alone = {name: x[item : item + 1] if x.ndim > 2 or name == "x8" else x for name, x in feeds.items()}
        alone["x7"] = np.array(end, np.int32)
        case = Case("SparseAttention", 1, [alone.get(f"x{i}") for i in range(len(inputs))], attributes, 3, DOMAIN)
        for ours, theirs in zip(outputs, run_in_place(*make_model(case, False)), strict=True):
            np.testing.assert_allclose(ours[item], theirs[0], atol=1e-5)
