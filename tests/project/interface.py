"""Lists the public interface, one promise to a line, so that an addition changes no line.

`make interface` runs this module to add what is new to interface.txt.
"""

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import json
import re
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import tilewright as tw
from tests.support import ROOT, run
from tilewright._binding._dispatch import Op

LISTING = ROOT / "tests" / "project" / "interface.txt"
PREFACE = "# The public interface. `make interface` adds to it. Offsets are for 64-bit Linux.\n"
HEADERS = sorted((ROOT / "include" / "tilewright").glob("*.h"))
INCLUDES = "".join(f"#include <tilewright/{header.name}>\n" for header in HEADERS)
# Only the library makes these, so their constructors may change.
RESULTS = {tw.Bound, tw.ContextInfo, tw.KernelChoice}


class Field(typing.NamedTuple):
    name: str
    type: str
    offset: int
    size: int
    alignment: int


class Struct(typing.NamedTuple):
    size: int
    fields: list[Field]


def clang(*options, code="", then_run=False):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text(INCLUDES + code)
        command = "clang", "-std=c11", f"-I{ROOT}/include", *options, "probe.c"
        output = run(*command, cwd=folder, LD_PRELOAD=None)
        return run("./a.out", cwd=folder, LD_PRELOAD=None) if then_run else output


def evaluate(expressions):
    """The value of each of C's integer expressions."""
    prints = "".join(f'printf("%lld ", (long long)({text}));\n' for text in expressions)
    output = clang(code=f"#include <stdio.h>\nint main(void) {{\n{prints}}}\n", then_run=True)
    return dict(zip(expressions, map(int, output.split()), strict=True))


@functools.cache
def syntax_tree():
    return json.loads(clang("-fsyntax-only", "-Xclang", "-ast-dump=json"))


def children(node, kind):
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def declarations(kind):
    return [node for node in children(syntax_tree(), kind) if node.get("name", "")[:3] == "tw_"]


def type_of(node):
    """Spelled the same by every version of clang."""
    return node["type"]["qualType"].replace("_Bool", "bool").replace(" [", "[")


@functools.cache
def c_structs():
    members = {
        node["name"]: {field["name"]: type_of(field) for field in children(node, "FieldDecl")}
        for node in declarations("RecordDecl")
        if node.get("completeDefinition")
    }
    places = {
        (struct, name): (
            f"offsetof({struct}, {name})",
            f"sizeof((({struct} *)0)->{name})",
            f"_Alignof({members[struct][name]})",
        )
        for struct in members
        for name in members[struct]
    }
    values = evaluate([f"sizeof({struct})" for struct in members] + [*sum(places.values(), ())])
    return {
        struct: Struct(
            values[f"sizeof({struct})"],
            [
                Field(name, kind, *map(values.get, places[struct, name]))
                for name, kind in members[struct].items()
            ],
        )
        for struct in members
    }


def c_lines():
    for header in HEADERS:
        yield f"#include <tilewright/{header.name}>"

    macros = sorted(set(re.findall(r"^#define (TW_\w+) ", clang("-E", "-dM"), re.M)) - {"TW_API"})
    for name, value in evaluate(macros).items():
        yield f"#define {name} {value}"

    enumerators = {
        constant["name"]: node.get("name", "enum")
        for node in children(syntax_tree(), "EnumDecl")
        for constant in children(node, "EnumConstantDecl")
        if constant["name"].startswith("TW_")
    }
    for name, value in evaluate(list(enumerators)).items():
        yield f"{enumerators[name]}: {name} = {value}"

    for node in declarations("TypedefDecl"):
        yield f"typedef {node['name']}: {type_of(node)}"
    for node in declarations("FunctionDecl") + declarations("VarDecl"):
        yield f"extern {node['name']}: {type_of(node)}"

    for name, (size, fields) in c_structs().items():
        yield (
            f"{name}: may grow at the end" if fields[0].name == "size" else f"{name}: {size} bytes"
        )
        for place, field in enumerate(fields):
            yield f"{name}.{field.name}: {field.type}, field {place} at byte {field.offset}"


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [value for part in typing.get_args(annotation) for value in choices(part)]


def function_lines(name, function):
    """The first line has all that a call must pass, so one more of those changes it."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    yield name + str(inspect.Signature([p for p in parameters if p.default is p.empty]))
    for place, p in enumerate(parameters):
        if p.default is not p.empty:
            yield f"{name}: {p}" + ("" if p.kind is p.KEYWORD_ONLY else f", or at position {place}")
        for value in choices(signature.parameters[p.name].annotation):
            yield f"{name}: {p.name} takes {value!r}"


def attributes(kind):
    """Fields, keys, and what the methods assign to `self`, with their annotations."""
    assigned = {
        node.attr: None
        for node in ast.walk(ast.parse(inspect.getsource(kind)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    return assigned | inspect.get_annotations(kind)


def class_lines(name, kind):
    yield f"class {name}"
    for base in kind.__mro__[1:-1]:
        if base.__module__ == "builtins":
            yield f"class {name}: derives from {base.__name__}"
    if inspect.isfunction(kind.__init__) and kind not in RESULTS:
        yield from function_lines(name, kind)

    data = attributes(kind)
    for member, annotation in data.items():
        if not member.startswith("_"):
            yield f"{name}.{member}"
            yield from (f"{name}.{member}: may be {value!r}" for value in choices(annotation))
    for member, value in vars(kind).items():
        is_protocol = member in ("__call__", "__enter__", "__iter__", "__len__", "__getitem__")
        if member not in data and (is_protocol or not member.startswith("_")):
            yield from object_lines(f"{name}.{member}", getattr(kind, member, value))


def object_lines(name, value):
    if isinstance(value, Op):
        yield from function_lines(name, value.bind)
        yield f"{name}.bind"
    elif inspect.isclass(value):
        yield from class_lines(name, value)
    elif inspect.isroutine(value):
        yield from function_lines(name, value)
    else:
        yield name


def public_names(module):
    """`__all__`, or else the functions and classes that the module defines."""
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def module_lines(name):
    module = importlib.import_module(name)
    for member in sorted(public_names(module)):
        yield from object_lines(f"{name}.{member}", getattr(module, member))


def parser_lines(command, parser):
    actions = parser._actions
    required = [a.option_strings[-1] if a.option_strings else a.dest for a in actions if a.required]
    yield command + (f": needs {', '.join(required)}" if required else "")
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from parser_lines(f"{command} {name}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [f"<{action.dest}>"]:
                takes_value = action.option_strings and action.nargs != 0
                yield f"{command} {flag}" + (" VALUE" if takes_value else "")
                yield from (f"{command} {flag}: takes {value}" for value in action.choices or ())


def command_lines():
    """Stops the program where it would read its arguments, and looks at its parser."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        importlib.import_module("tilewright.__main__").main()
    return parser_lines("python -m tilewright", parse.call_args.args[0])


MODULES = "tilewright", "tilewright.fla", "tilewright.hf"
SECTIONS = {
    "C": c_lines,
    **{name: functools.partial(module_lines, name) for name in MODULES},
    "command line": command_lines,
}


def current(section):
    return list(dict.fromkeys(SECTIONS[section]()))


def promised(section):
    paragraphs = (text.splitlines() for text in LISTING.read_text().split("\n\n"))
    return next((lines[1:] for lines in paragraphs if lines[:1] == [f"[{section}]"]), [])


def fields_in_padding():
    """New fields that lie within their struct's listed size. There an older program has padding,
    with any bytes in it, and its `size` does not tell the library that it lacks the field."""
    listed = {line.partition(":")[0] for line in promised("C")}
    for name, (_, fields) in c_structs().items():
        old = [field for field in fields if f"{name}.{field.name}" in listed]
        if old:
            alignment = max(field.alignment for field in old)
            size = -(-(old[-1].offset + old[-1].size) // alignment) * alignment
            for field in fields:
                if field not in old and field.offset < size:
                    yield f"{name}.{field.name} is at byte {field.offset} of the listed {size}"


def describe_break(section, lines):
    """Empty if `lines` keep every promise."""
    if section == "C" and (hidden := list(fields_in_padding())):
        advice = "Add fields after the listed size: start with one of 8 bytes, such as an int64_t."
        return "\n  ".join(["BREAK: these new fields lie in padding:", *hidden]) + f"\n{advice}"
    lost = [line for line in promised(section) if line not in lines]
    advice = (
        "If that is meant, delete them from tests/project/interface.txt and run `make interface`."
    )
    return "\n  ".join(["BREAK: these are gone or changed:", *lost]) + f"\n{advice}" if lost else ""


def update():
    sections = {section: current(section) for section in SECTIONS}
    if breaks := [text for item in sections.items() if (text := describe_break(*item))]:
        sys.exit("\n".join(breaks))
    paragraphs = ("\n".join([f"\n[{section}]", *lines, ""]) for section, lines in sections.items())
    LISTING.write_text(PREFACE + "".join(paragraphs))


if __name__ == "__main__":
    update()
