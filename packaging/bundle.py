"""Packs an installed prefix into an archive that runs elsewhere, with its libraries from this environment."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ENVIRONMENT = Path(sys.prefix).resolve()


def patchelf(*arguments: str | Path) -> str:
    command = [ENVIRONMENT / "bin/patchelf", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def needed_libraries(binaries: list[Path], without: list[str]) -> set[Path]:
    """What they link from this environment, at any depth."""
    found: set[Path] = set()
    waiting = list(binaries)
    while waiting:
        for name in patchelf("--print-needed", waiting.pop()).split():
            library = ENVIRONMENT / "lib" / name
            if library not in found and library.exists() and not any(map(library.match, without)):
                found.add(library)
                waiting.append(library)
    return found


def add_libraries(prefix: Path, also: list[str], without: list[str]) -> None:
    binaries = [*(prefix / "bin").iterdir(), *prefix.rglob("*.so")]
    libraries = needed_libraries(binaries, without)
    libraries |= {library for pattern in also for library in (ENVIRONMENT / "lib").glob(pattern)}
    copied: dict[Path, str] = {}
    for library in sorted(libraries):
        # One library under two names must stay one, or it would be loaded twice.
        if (first := copied.setdefault(library.resolve(), library.name)) == library.name:
            shutil.copy(library, prefix / "lib")
        else:
            (prefix / "lib" / library.name).symlink_to(first)
    for binary in binaries:
        patchelf("--force-rpath", "--set-rpath", f"$ORIGIN/{os.path.relpath(prefix / 'lib', binary.parent)}", binary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("archive", type=Path, help="a .tar.gz or .tar.xz")
    parser.add_argument("--also", nargs="*", default=[], metavar="PATTERN", help="libraries that are loaded by name")
    parser.add_argument("--without", nargs="*", default=[], metavar="PATTERN", help="libraries that the host supplies")
    arguments = parser.parse_args()
    add_libraries(arguments.prefix, arguments.also, arguments.without)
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
