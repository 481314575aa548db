"""The configs that come with the package. A file's first line says what it is for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# The paper runs each of its searches on these. Only the number of classes differs.
_DATA_SETS = {
    "cifar10": ("CIFAR-10", 10),
    "cifar100": ("CIFAR-100", 100),
    "tiny-imagenet": ("Tiny ImageNet", 200),
    "sun397": ("SUN397", 397),
}
_FAMILY = "\nfamily: {"


@dataclass(frozen=True)
class Preset:
    summary: str
    text: str


def presets() -> dict[str, Preset]:
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.yaml")):
        text = path.read_text(encoding="utf-8")
        summary = text.partition("\n")[0].removeprefix("# ").removesuffix(".")
        found[path.stem] = Preset(summary, text)
        if path.stem.startswith("paper-"):
            for name, (title, classes) in _DATA_SETS.items():
                own = text.replace(_FAMILY, f"{_FAMILY}num_classes: {classes}, ")
                found[f"{path.stem}-{name}"] = Preset(f"The same for {title}", own)
    return found
