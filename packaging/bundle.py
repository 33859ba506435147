"""Makes an archive of an installed prefix that runs elsewhere: the libraries that it takes from the environment go in."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path


def needed_libraries(binary: Path) -> list[Path]:
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    return [Path(os.path.normpath(path)) for path in re.findall(r"=> (/.*) \(0x", listing)]


def add_libraries(prefix: Path, patterns: list[str]) -> None:
    """Those of this environment. `patterns` name more, which are loaded by name at run time."""
    own = Path(sys.prefix).resolve() / "lib"
    binaries = [*(prefix / "bin").iterdir(), *(prefix / "lib").glob("*.so")]
    libraries = {library for binary in binaries for library in needed_libraries(binary)}
    libraries |= {library for pattern in patterns for library in own.glob(pattern)}
    copied: dict[Path, str] = {}
    for library in sorted(library for library in libraries if library.parent.resolve() == own):
        # One library under two names must stay one, or it would be loaded twice.
        if (first := copied.setdefault(library.resolve(), library.name)) == library.name:
            shutil.copy(library, prefix / "lib")
        else:
            (prefix / "lib" / library.name).symlink_to(first)
    for binary in binaries:
        subprocess.run(
            [own.parent / "bin/patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", binary], check=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("archive", type=Path, help="a .tar.gz or .tar.xz")
    parser.add_argument("--also", nargs="*", default=[], metavar="PATTERN")
    arguments = parser.parse_args()
    add_libraries(arguments.prefix, arguments.also)
    is_xz = arguments.archive.suffix == ".xz"
    with (
        tarfile.open(arguments.archive, "w:xz")
        if is_xz
        else tarfile.open(arguments.archive, "w:gz", compresslevel=3) as archive
    ):
        archive.add(arguments.prefix, arguments.prefix.name)
    print(f"{arguments.archive}: {arguments.archive.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
