"""Files and models from other libraries give what those libraries give."""

import io
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import skl2onnx
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

import rushlight

PROGRAM = Path(__file__).parents[2] / "build/bin/rushlight"
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize(("classes", "trees"), [(2, 10), (2, 14), (2, 30), (3, 12)])
def test_a_forest_breaks_ties_as_scikit_learn_does(kind, classes, trees):
    x = RANDOM.standard_normal((2000, 5), np.float32)
    forest = kind(trees, random_state=0).fit(x[:300], RANDOM.integers(classes, size=300))
    model = skl2onnx.to_onnx(forest, x[:1], options={"zipmap": False})
    np.testing.assert_array_equal(rushlight.InferenceSession(model).run(None, {"X": x})[0], forest.predict(x))


def saved(mode, kind, **options):
    file = io.BytesIO()
    Image.fromarray(RANDOM.integers(256, size=(9, 7, 4), dtype=np.uint8), "CMYK").convert(mode).save(
        file, kind, **options
    )
    return file.getvalue()


IMAGES = {
    "cmyk jpeg": saved("CMYK", "JPEG"),
    "cmyk tiff": saved("CMYK", "TIFF"),
    "bigtiff": saved("RGB", "TIFF", big_tiff=True),
    "ppm": saved("RGB", "PPM"),
    "pgm": saved("L", "PPM"),
    "pbm": saved("1", "PPM"),
    "plain pbm without blanks": b"P1\n4 2\n0110\n1001",
    "pgm of 16 levels": b"P5 4 1 15\n\x0f\x00\x07\x01",
    "pgm of 101 levels": b"P5 4 1 100\n\x64\x00\x32\x01",
    "plain ppm with a comment": b"P3\n# by hand\n2 1 100\n0 50 100 1 99 33\n",
    "bmp of 5 bits": b"BM" + struct.pack("<I4xIIiiHH24x", 86, 54, 40, 4, 4, 1, 16) + RANDOM.bytes(32),
    "ppm of 10 bits": b"P6 1 1 1023\n\x03\xff\x02\x00\x00\x40",
}
DECODER = "g (uint8[N] file) => (y) { y = ImageDecoder (file) }"


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_decodes_as_in_pillow(parse, name):
    (pixels,) = rushlight.InferenceSession(parse(DECODER)).run(None, {"file": np.frombuffer(IMAGES[name], np.uint8)})
    expected = np.asarray(Image.open(io.BytesIO(IMAGES[name])).convert("RGB"))
    # The two round a scaled level differently.
    np.testing.assert_allclose(pixels.astype(int), expected.astype(int), atol=1, strict=True)


def test_a_netpbm_file_that_is_cut_short_decodes_to_nothing(parse):
    file = np.frombuffer(IMAGES["ppm"][:-40], np.uint8)
    assert rushlight.InferenceSession(parse(DECODER)).run(None, {"file": file})[0].size == 0


def test_the_hubs_shared_blobs_are_read_and_nothing_beyond_them(parse, tmp_path):
    model = parse("g (float[300] x) => (y) { y = Add (x, w) }", w=np.ones(300, np.float32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    snapshot, blobs = tmp_path / "hub/models--a--b/snapshots/0/onnx", tmp_path / "hub/models--a--b/blobs"
    for name in ("m.onnx", "m.data"):
        shared = tmp_path / "hub/blobs" / name[2:4] / name
        for folder in (shared.parent, snapshot, blobs):
            folder.mkdir(parents=True, exist_ok=True)
        shared.write_bytes((tmp_path / name).read_bytes())
        (blobs / name).symlink_to(shared)
        (snapshot / name).symlink_to(blobs / name)
    assert rushlight.InferenceSession(snapshot / "m.onnx").run(None, {"x": np.ones(300, np.float32)})[0].min() == 2

    (blobs / "m.data").unlink()
    (blobs / "m.data").symlink_to(tmp_path / "m.data")
    with pytest.raises(rushlight.Error, match="outside the model's folder"):
        rushlight.InferenceSession(snapshot / "m.onnx")


@pytest.mark.parametrize("change", ["overwrite", "replace"])
def test_a_model_that_is_overwritten_during_a_command_is_noticed(parse, tmp_path, change):
    path = tmp_path / "m.onnx"
    source = "g (int64[1] i) => (y) { y = Gather (table, i) }"
    onnx.save(parse(source, table=np.ones((8192, 1024), np.float32)), path)
    other = parse(source, table=np.zeros((8192, 1024), np.float32)).SerializeToString()
    index = io.BytesIO()
    np.save(index, np.array([5]))
    os.mkfifo(tmp_path / "i.npy")
    command = [PROGRAM, "run", path, "-i", f"i={tmp_path / 'i.npy'}"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with (tmp_path / "i.npy").open("wb") as pipe:  # The program opens it once the model is loaded.
        before = path.stat()
        if change == "replace":
            path.unlink()
        path.write_bytes(other)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        pipe.write(index.getvalue())
    output = process.communicate(timeout=60)[0]
    assert ("changed while it was in use" if change == "overwrite" else "[[1, 1, 1") in output
