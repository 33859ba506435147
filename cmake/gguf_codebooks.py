"""Prints the codebooks of DequantizePacked as C++ arrays. The argument is the folder of ONNX's source package."""

import runpy
import sys

codebooks = runpy.run_path(f"{sys.argv[1]}/onnx/reference/ops/_gguf_codebooks.py")["CODEBOOKS"]
for name, (_row_width, levels, bits, packed) in codebooks.items():
    entries = [levels[(byte >> first) % 2**bits] for byte in bytes.fromhex(packed) for first in range(0, 8, bits)]
    constant = "k" + "".join(word.capitalize() for word in name.split("_"))
    print(f"constexpr std::array<int8_t, {len(entries)}> {constant}{{{', '.join(map(str, entries))}}};")
