"""Python imports form no circle, and C includes point one way."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

PACKAGES = ["python/tilewright", "reference", "bench", "tests"]  # Each may import earlier ones.
MAY_INCLUDE = {
    "include": {"include"},
    "common": {"include", "common"},
    "cpu": {"include", "common", "cpu"},
    "cuda": {"include", "common", "cuda"},
    "plugins": {"include", "plugins"},
}


def imported_names(path, package):
    """Imports inside functions count. `from a import b` gives "a.b", whatever b is."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """For each of the project's modules, the others that it imports."""
    names = {}
    for folder in (ROOT / package for package in PACKAGES):
        for path in folder.rglob("*.py"):
            package = ".".join(path.parent.relative_to(folder.parent).parts)
            module = package if path.stem == "__init__" else f"{package}.{path.stem}"
            names[module] = [*imported_names(path, package)]
    return {
        module: {name if name in names else name.rpartition(".")[0] for name in own} & names.keys()
        for module, own in names.items()
    }


def test_imports_form_no_circle(imports):
    # This one is imported inside a function.
    assert "tilewright._binding._traced" in imports["tilewright._binding._dispatch"]
    graphlib.TopologicalSorter(imports).prepare()


def test_packages_import_only_those_below_them(imports):
    def layer(module):
        return [folder.split("/")[-1] for folder in PACKAGES].index(module.split(".")[0])

    assert not [(a, b) for a in imports for b in imports[a] if layer(b) > layer(a)]


def included_folders(path):
    """The top folders of the files that it includes. System and generated headers are in none."""
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
        places = (folder / name for folder in (path.parent, ROOT, ROOT / "include"))
        if found := next((place for place in places if place.is_file()), None):
            yield found.resolve().relative_to(ROOT).parts[0]


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_one_way(folder):
    sources = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".c", ".h", ".cu", ".cuh")]
    edges = {(path, other) for path in sources for other in included_folders(path)}
    assert edges and not [edge for edge in edges if edge[1] not in MAY_INCLUDE[folder]]
