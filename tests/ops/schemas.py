"""Keeps a change to ONNX's operators from running on kernels and rules that were written before it.

`check VERSION` fails unless each version of each operator has the digest that reviewed_schemas.txt gives it. The digest
covers the prose too, since the standard corrects operators in place. `show` prints what the digests are taken of.
docs/building.md has the steps of an upgrade.
"""

import hashlib
import itertools
import re
import sys
from pathlib import Path

import onnx

ROOT = Path(__file__).parents[2]
REVIEWED = Path(__file__).with_name("reviewed_schemas.txt")


def qualified_name(schema):
    return f"{schema.domain}:{schema.name}".removeprefix(":")


def all_schemas():
    return sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: (qualified_name(s), s.since_version))


def describe(schema):
    lines = [f"#### {qualified_name(schema)}-{schema.since_version}", *(schema.doc or "").splitlines()]
    for value in [*schema.inputs, *schema.outputs]:
        lines.append(f"{value.option.name} {value.name} {sorted(value.types)}: {value.description}")
    for name, attribute in sorted(schema.attributes.items()):
        default = onnx.helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None
        lines.append(f"{attribute.type.name} {name} = {'required' if attribute.required else default}")
        lines.append(attribute.description)
    return "\n".join(filter(None, map(str.strip, lines)))


def entry(schema):
    return f"{schema.since_version}={hashlib.sha256(describe(schema).encode()).hexdigest()[:6]}"


def files_naming(op_type):
    in_a_string = re.compile(rf'"[^"\n]*\b{op_type}\b[^"\n]*"')
    folders = ("fast", "kernels", "ops", "runtime", "toolkit")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.cpp")]
    return sorted(str(path.relative_to(ROOT)) for path in sources if in_a_string.search(path.read_text()))


def find_unreviewed(listing):
    """A message for each operator whose line in the listing is missing or out of date."""
    reviewed = {name: entries for name, *entries in map(str.split, listing.splitlines())}
    for name, schemas in itertools.groupby(all_schemas(), qualified_name):
        entries = [entry(schema) for schema in schemas]
        versions = [item.split("=")[0] for item in entries if item not in reviewed.get(name, [])]
        if versions:
            files = ", ".join(files_naming(name.split(":")[-1])) or "no file yet"
            line = " ".join([name, *entries])
            yield f"{name} is new or changed at {', '.join(versions)}. Review {files}, then list:\n{line}"


def check(linked_version):
    if onnx.__version__ != linked_version:
        sys.exit(
            f"libonnx is {linked_version}, but the Python package, whose schemas are checked, is {onnx.__version__}"
        )
    if messages := list(find_unreviewed(REVIEWED.read_text())):
        sys.exit("\n".join(messages))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["check", version]:
            check(version)
        case ["show"]:
            print("\n".join(map(describe, all_schemas())))
        case _:
            sys.exit(__doc__)
