"""The docs' examples run, their signatures are the real ones, and their links lead somewhere."""

import ast
import inspect
import operator
import re

import pytest

import tilewright as tw
from tests.support import BUILD, ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def fences(language):
    pattern = rf"```{language}\n(.*?)```"
    return [(page, code) for page in PAGES for code in re.findall(pattern, page.read_text(), re.S)]


def declarations(code):
    """Each C function's prototype, and each struct's fields as (type, declarator), by name."""
    code = " ".join(re.sub(r"/\*.*?\*/", "", code, flags=re.S).split())
    found = dict(re.findall(r"tw_status (tw_\w+)(\(.*?\));", code))
    for name, body in re.findall(r"typedef struct (\w+) {(.*?)}", code):
        lines = re.findall(r" ((?:const )?\w+) (.*?);", body)
        found[name] = [(type, field) for type, fields in lines for field in fields.split(", ")]
    return found


def documented_signatures():
    signatures = {}
    for _, text in fences("text"):
        for name, parameters in re.findall(r"^tw\.([\w.]+)(\(.*?\))$", text, re.S | re.M):
            signatures[name] = ast.unparse(ast.parse(f"def f{parameters}: ...").body[0].args)
    return signatures


@pytest.mark.parametrize("code", [pytest.param(c, id=page.name) for page, c in fences("python")])
def test_example(code):
    if "transformers" in code:
        pytest.importorskip("transformers")
    exec(code, {})


@pytest.mark.toolchain
def test_c_example(tmp_path):
    (code,) = (code for _, code in fences("c") if not declarations(code))
    includes = "#include <stdio.h>\n#include <tilewright/tilewright.h>\n"
    (tmp_path / "main.c").write_text(f'{includes}int main(void) {{{code}printf("%.3f", *x[0]);}}')
    flags = "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{BUILD}", "-ltilewright"
    run("cc", "main.c", *flags, f"-Wl,-rpath,{BUILD}", cwd=tmp_path)
    assert run(tmp_path / "a.out") == "0.090"


def test_python_signatures():
    signatures = documented_signatures()
    assert {name for name in tw.__all__ if hasattr(getattr(tw, name), "bind")} < set(signatures)
    for name, documented in signatures.items():
        real = inspect.signature(operator.attrgetter(name)(tw)).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in real if p.name != "self"]
        assert f"({documented})" == str(inspect.Signature(bare)), name


def test_c_declarations():
    real = declarations("".join(path.read_text() for path in ROOT.glob("include/tilewright/*.h")))
    documented = declarations("".join(code for _, code in fences("c")))
    assert {name for name in real if name.endswith("_args")} < set(documented)
    assert documented == {name: real[name] for name in documented}


def test_links():
    pattern = r"\]\((.*?)(?:#(.*?))?\)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert links
    for page, to, heading in links:
        target = page.parent / to if to else page
        assert target.exists(), f"{page.name}: {to}"
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in target.read_text().lower(), heading


def test_paths():
    """A source file that a page or a comment names by its path exists."""
    folders = "bench|common|cpu|cuda|examples|include|plugins|python|reference|tests"
    files = [path for folder in folders.split("|") for path in (ROOT / folder).rglob("*.*")]
    suffixes = "c", "h", "cu", "cuh", "py", "build"
    pattern = rf"(?<![\w/.<])(?:{folders})/[\w/]+\.(?:{'|'.join(suffixes)})\b"
    for source in PAGES + [path for path in files if path.suffix[1:] in suffixes]:
        for path in re.findall(pattern, source.read_text()):
            assert (ROOT / path).exists(), f"{source} names {path}"
