"""Imports run one way, as docs/architecture.md says. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.support.processes import ROOT

# A part may import only from the lines above its own.
LEVELS = [
    ["fastrec_kernels"],
    ["fastrec.files", "fastrec.progress"],
    ["fastrec.nn", "fastrec.data"],
    ["fastrec.models", "fastrec.adapters", "fastrec.checking"],
    ["fastrec.training"],
    ["fastrec.benchmarks"],
    ["fastrec.profiling"],
    ["fastrec.cli"],
    ["fastrec.__main__", "bench"],
    ["tests"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports(*folders):
    """Each module's name, with every name that it imports."""
    found = []
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels.")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                found += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    assert found
    return found


def part_of(name):
    return next((part for part in LEVEL_OF if f"{name}.".startswith(f"{part}.")), None)


def runs_the_wrong_way(module, name):
    importer, imported = part_of(module), part_of(name)
    if imported is None:  # the top level's names lead to any part, so only what lies outside the package may use them
        return name.partition(".")[0] == "fastrec" and name != "fastrec.__version__" and importer != "bench"
    return importer != imported and LEVEL_OF[importer] <= LEVEL_OF[imported]


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        ("fastrec.models.naml", "fastrec.nn.Rows", False),
        ("fastrec.nn.text", "fastrec.models.NAML", True),
        ("fastrec.nn.text", "fastrec.data.events", True),
        ("fastrec_kernels.backends", "fastrec", True),
        ("fastrec.data.columns", "fastrec.profile", True),
        ("bench.shapes", "tests.support.hosts", True),
    ],
)
def test_the_rule(module, name, wrong):
    assert runs_the_wrong_way(module, name) == wrong


def test_every_part_imports_only_what_comes_before_it():
    found = [each for each in imports("kernels", "fastrec", "bench") if each[0] != "fastrec.__init__"]
    assert {module for module, _ in found if part_of(module) is None} == set(), "give it a place in LEVELS"
    assert [each for each in found if runs_the_wrong_way(*each)] == []


def test_no_two_operations_need_each_other():
    shared, needs = {"cpu", "gpu"}, {}
    for module, name in imports("kernels"):
        importer, imported = module.split(".")[1], name.split(".")[1:2]
        if name.startswith("fastrec_kernels.") and importer not in shared and imported != [importer]:
            needs.setdefault(importer, set()).update(imported)
    order = list(TopologicalSorter(needs).static_order())  # which raises for a cycle, and names it
    assert order.index("rows") < order.index("pool") < order.index("target")


def test_only_the_gpus_own_files_import_triton():
    """It may be absent."""
    users = {module for module, name in imports("kernels", "fastrec") if name.partition(".")[0] == "triton"}
    assert users and all(".gpu" in module for module in users), users
