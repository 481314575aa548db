"""Imports point one way: those inside functions, and those for type checkers, too."""

import ast
import graphlib
import re

from tests.building import ROOT

# Each part imports only from the lines below its own.
LAYERS = [
    "__main__",
    "cli",
    "jobs",
    "report",
    "pipeline bench",
    "shrinking",
    "config",
    "latency",
    "search training pretrained export prediction",
    "refitting",
    "evaluation validation",
    "supernet data",
    "families",
    "steps",
    "ops space ranks preprocessing image_processor",
    "devices geometry hub seeding seen times timm_layout writing yaml_text",
    "errors",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "s4ext").rglob("*.py")
}


def imported(source):
    """The files of s4ext that this source names, anywhere."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                names.add(inner if inner in FILES else node.module)
        elif isinstance(node, ast.Call) and re.search(
            r"(import_module|__import__|resolve_name)$", ast.unparse(node.func)
        ):
            assert "s4ext" not in ast.unparse(node), "this hides an import"
    return names & FILES.keys()


IMPORTS = {name: imported(path.read_text()) for name, path in FILES.items()}


def part_of(name):
    """The folder or file just below s4ext. The top itself holds only the version."""
    return name.partition(".")[2].partition(".")[0]


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert len(order) == len(FILES) > 100


def test_imports_point_down():
    level = {part: number for number, layer in enumerate(LAYERS) for part in layer.split()}
    assert level.keys() >= set(map(part_of, FILES)) - {""}, "give each part its layer"
    upward = [
        f"{name} imports {other}"
        for name, others in IMPORTS.items()
        for other in others - {"s4ext"}
        if part_of(name) != part_of(other) and level[part_of(other)] <= level[part_of(name)]
    ]
    assert upward == []


def test_nothing_goes_round_by_the_public_names():
    """They are imported on first use, which no import statement shows."""
    for name, path in FILES.items():
        if "s4ext" in IMPORTS[name]:
            tree = ast.parse(path.read_text())
            used = {
                alias.name
                for node in ast.walk(tree)
                if isinstance(node, ast.ImportFrom) and node.module == "s4ext"
                for alias in node.names
            } | {
                node.attr
                for node in ast.walk(tree)
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "s4ext"
            }
            assert used <= {"__version__", "_space"}, name


def test_imports_inside_functions_and_conditions_are_seen():
    source = "def f():\n    from s4ext.cli import output, main\nif False:\n    import s4ext.errors"
    assert imported(source) == {"s4ext.cli.output", "s4ext.cli", "s4ext.errors"}
