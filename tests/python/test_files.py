"""Input files as NumPy itself saves them, through the command line."""

import zipfile

import numpy as np
import onnx
import pytest

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64", [False, True])
def test_an_archive_is_read_however_it_is_stored(save, zip64, parse, program, tmp_path, monkeypatch):
    onnx.save(parse("g (float[2,3] x) => (y) { y = Neg (x) }"), tmp_path / "m.onnx")
    with monkeypatch.context() as patch:
        if zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 0)  # As if it were above 2 GB.
        save(tmp_path / "in.npz", x=np.asfortranarray(X.astype(">f8")))
    assert (b"PK\x06\x06" in (tmp_path / "in.npz").read_bytes()) == zip64
    program("run", "m.onnx", "--load-inputs", "in.npz", "--save-outputs", "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], -X)
