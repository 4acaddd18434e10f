"""What is released stays working, and the binding lays its structs out as C does."""

import ctypes
import re
import shutil
import struct
import sys

import pytest

from tests.project import interface
from tilewright import _library
from tilewright._binding import _tensor
from tilewright._binding._op import ArgumentStruct

needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
DLPACK = "tilewright._binding._dlpack"  # Its structs are not ours.


@pytest.mark.parametrize("section", interface.SECTIONS)
def test_the_listing_holds(section):
    if section == "C" and not shutil.which("clang"):
        pytest.skip("needs clang")
    if section.startswith("tilewright."):
        pytest.importorskip("torch")
    lines, promised = interface.current(section), interface.promised(section)
    if problem := interface.describe_break(section, lines):
        pytest.fail(problem, pytrace=False)
    if new := [line for line in lines if line not in promised]:
        pytest.fail("\n  ".join(["Run `make interface` to list these:", *new]), pytrace=False)


@needs_clang
def test_no_struct_may_grow_into_its_padding(tmp_path, monkeypatch):
    """Three structs end in padding here, and one of them grows as it should."""
    (tmp_path / "interface.txt").write_text(
        "[C]\n" + "".join(f"tw_{s}.{f}: listed\n" for s in "abc" for f in ("size", "flag"))
    )
    additions = {"a": "int more;", "b": "bool more; long last;", "c": "long more; int last;"}
    code = "".join(
        f"typedef struct tw_{name} {{ size_t size; bool flag; {fields} }} tw_{name};\n"
        for name, fields in additions.items()
    )
    monkeypatch.setattr(interface, "INCLUDES", "#include <stdbool.h>\n#include <stddef.h>\n" + code)
    monkeypatch.setattr(interface, "LISTING", tmp_path / "interface.txt")
    for cached in "syntax_tree", "c_structs":
        monkeypatch.setattr(interface, cached, getattr(interface, cached).__wrapped__)
    assert interface.describe_break("C", interface.promised("C")).splitlines()[:-1] == [
        "BREAK: these new fields lie in padding:",
        "  tw_a.more is at byte 12 of the listed 16",
        "  tw_b.more is at byte 9 of the listed 16",
    ]


@needs_clang
def test_every_function_is_exported():
    names = [node["name"] for node in interface.declarations("FunctionDecl")]
    assert names and [name for name in names if not hasattr(_library.library, name)] == []


def in_the_binding(wanted):
    return {
        f"{module_name}.{name}": value
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("tilewright.") and module_name != DLPACK
        for name, value in vars(module).items()
        if wanted(value)
    }


ARGUMENT_STRUCTS = in_the_binding(lambda value: isinstance(value, ArgumentStruct))
CTYPES_STRUCTS = in_the_binding(lambda value: isinstance(value, type(ctypes.Structure)))


def flat_fields(name, start=0):
    """With arrays of tensors or pointers opened, and nested structs other than tensors."""
    structs = interface.c_structs()
    for field in structs[name].fields:
        if array := re.fullmatch(r"(.*(?:tw_tensor|\*))\[(\d+)\]", field.type):
            size = field.size // int(array[2])
            for i in range(int(array[2])):
                offset = start + field.offset + i * size
                yield interface.Field(f"{field.name}[{i}]", array[1], offset, size, *field[4:])
        elif field.type in structs and field.type != "tw_tensor":
            for inner in flat_fields(field.type, start + field.offset):
                yield inner._replace(name=f"{field.name}.{inner.name}")
        else:
            yield field._replace(offset=start + field.offset)


def c_layout(name):
    """The size, and each field's offset, size and whether it is a float."""
    size, fields = interface.c_structs()[name].size, list(flat_fields(name))
    return size, [(field.offset, field.size, field.type == "float") for field in fields]


def format_layout(text):
    text = text.replace(_tensor.FORMAT, f"0P{struct.calcsize(_tensor.FORMAT)}s")
    before, fields = "", []
    for count, code in re.findall(r"(\d*)(\D)", text):
        for item in [count + code] if code == "s" or count == "0" else code * int(count or 1):
            before += item
            if size := struct.calcsize(item):
                fields.append((struct.calcsize(before) - size, size, code == "f"))
    return struct.calcsize(text), fields


@needs_clang
@pytest.mark.parametrize("packer", ARGUMENT_STRUCTS.values(), ids=ARGUMENT_STRUCTS)
def test_argument_formats_match_c(packer):
    def tensors(name):
        return tuple(f.name.split(".")[-1] for f in flat_fields(name) if f.type == "tw_tensor")

    names = tuple(name.removesuffix("_cache") for name in packer._names)  # k_cache is cache.k
    twins = (name for name in interface.c_structs() if tensors(name) == names)  # GDN's are KDA's.
    assert format_layout(packer._struct.format) in map(c_layout, twins)


@needs_clang
@pytest.mark.parametrize("kind", CTYPES_STRUCTS.values(), ids=CTYPES_STRUCTS)
def test_ctypes_structs_match_c(kind):
    def names(name):
        return [f.name.replace(".", "_") for f in flat_fields(name)]

    members = dict(kind._fields_)
    (twin,) = (name for name in interface.c_structs() if names(name) == list(members))
    fields = [
        (getattr(kind, name).offset, ctypes.sizeof(member), member is ctypes.c_float)
        for name, member in members.items()
    ]
    assert (ctypes.sizeof(kind), fields) == c_layout(twin)
