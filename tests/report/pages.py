"""Reads a report back as a tree, and its plots as the figures that a reader would take off them."""

import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np

from s4ext.report import write_report
from s4ext.report.drawing import COLORS

_TICK = "(\N{MINUS SIGN}?[0-9.]+)([kMG]?)"
_UNITS = {"k": 1e3, "M": 1e6, "G": 1e9}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def report(folder, out=None):
    parser = _Parser()
    parser.feed(write_report(folder, out).read_text(encoding="utf-8").strip())
    return parser.tree.close()


def part(page, name):
    return page.find(f".//*[@id='{name}']")


def text(element):
    return " ".join("".join(element.itertext()).split())


def rows(element):
    return [[text(cell) for cell in row] for row in element.iter("tr")]


def loaded_model(page):
    """Runs the page's lines of Python."""
    names = {}
    exec("".join(part(page, "loading").itertext()), names)
    return names["model"]


def rewrite_result(folder, change):
    result = json.loads((folder / "result.json").read_text())
    change(result)
    (folder / "result.json").write_text(json.dumps(result))
    return result


def records(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


def cut(source, target, lines):
    """The folder as it was when its journal had so many lines, and half of the next."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    whole = (source / "journal.jsonl").read_text().splitlines(keepends=True)
    (target / "journal.jsonl").write_text("".join(whole[:lines]) + "".join(whole[lines:])[:20])
    (target / "result.json").unlink()
    saved = {record["key"] for record in records(source)[1:lines]}
    for path in target.rglob("*.safetensors"):
        if str(path.relative_to(target)) not in saved:
            path.unlink()
    return target


class Scatter:
    """A plot against size. Places on it are turned into values by its own tick labels."""

    def __init__(self, svg):
        self._svg = svg
        across, up = [], []
        for group in svg.iter("g"):
            labels = [label.text for label in group.iter("text")]
            if len(labels) == 1 and (tick := re.fullmatch(_TICK, labels[0])):
                value = float(tick[1].replace("\N{MINUS SIGN}", "-")) * _UNITS.get(tick[2], 1)
                if (mark := group.find(".//use")) is not None:
                    across.append((float(mark.get("x")), value))
                elif (line := group.find(".//path[@clip-path]")) is not None:
                    up.append((float(line.get("d").split()[2]), value))
        self._x, self._y = (np.poly1d(np.polyfit(*np.transpose(own), 1)) for own in (across, up))

    def marks(self, color):
        places = [
            (float(use.get("x")), float(use.get("y")))
            for group in self._svg.iterfind(".//g[@clip-path]")
            for use in group.iterfind("use")
            if COLORS[color] in use.get("style")
        ]
        return np.array([(self._x(x), self._y(y)) for x, y in places]).reshape(-1, 2)

    def bars(self, color):
        """The middle and the height of each upright bar."""
        paths = self._svg.iterfind(".//path[@clip-path]")
        corners = [
            re.findall(r"[-\d.]+", p.get("d")) for p in paths if COLORS[color] in p.get("style")
        ]
        boxes = np.array(corners, dtype=float)
        return np.transpose([self._x(boxes[:, :4:2].mean(axis=1)), self._y(boxes[:, 5])])

    def limits(self):
        lines = [
            path for path in self._svg.iter("path") if COLORS["budget"] in path.get("style", "")
        ]
        return sorted(self._x(float(line.get("d").split()[1])) for line in lines)
