"""Imports point one way, as docs/architecture.md gives it."""

import ast
import re

from tests.building import ROOT

LATE_IMPORTS_OF_FORMATS = {"space/subnet.py", "space/search_space.py", "supernet/supernet.py"}


def test_imports_point_down():
    page = (ROOT / "docs/architecture.md").read_text()
    order = re.search(r"Imports point one way: (.*?)\. ", page, re.DOTALL)[1].split(">")
    level = {name: i for i, layer in enumerate(order) for name in re.findall(r"`(\w+)`", layer)}
    package, upward = ROOT / "s4ext", set()
    assert level.keys() == {path.parent.name for path in package.glob("*/__init__.py")}
    for path in package.glob("*/**/*.py"):
        own = path.relative_to(package)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("s4ext."):
                other = node.module.split(".")[1]
                if other != own.parts[0] and level.get(other, len(order)) <= level[own.parts[0]]:
                    upward.add((str(own), other))
    assert upward == {(path, "pretrained") for path in LATE_IMPORTS_OF_FORMATS}
