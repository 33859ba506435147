"""Checks that includes point only one way between the folders. docs/architecture.md says why."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PUBLIC = ("runtime/include/", "toolkit/include/")
# What a tuned kernel may know of the engine: tensors, but no node and no value.
TENSORS = tuple(f"runtime/include/rushlight/{name}.h" for name in ("error", "memory", "shape_cache", "tensor"))
ENGINE = ("runtime/include/", "runtime/shapes/")
# For each folder, the paths that its files may include, besides support/.
ALLOWED = {
    "support/": ("runtime/include/rushlight/error.h",),
    "runtime/": ("runtime/",),
    "ops/": ("ops/", *ENGINE),
    "kernels/": ("kernels/", "runtime/shapes/", *TENSORS),
    "fast/": ("fast/", "kernels/", "ops/", *ENGINE),
    "toolkit/": ("toolkit/", *PUBLIC),
    "cli/": ("cli/", *PUBLIC),
    "python/": ("python/", *PUBLIC),
}


def included_paths(source: Path) -> Iterator[str]:
    """Generated headers are in no folder, and are left out."""
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        yield from (folder + name for folder in ("", *PUBLIC) if (ROOT / folder / name).exists())


def wrong_includes() -> Iterator[str]:
    for folder, allowed in ALLOWED.items():
        for source in sorted([*(ROOT / folder).rglob("*.cpp"), *(ROOT / folder).rglob("*.h")]):
            for path in included_paths(source):
                if not path.startswith(("support/", *allowed)):
                    yield f"{source.relative_to(ROOT)} may not include {path}"


if __name__ == "__main__":
    sys.exit("\n".join(wrong_includes()) or None)
