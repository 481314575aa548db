"""The model found, as a table and as the Python that loads it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from s4ext.families import Family
from s4ext.report.state import Best, RunState
from s4ext.space.steps import outline_of
from s4ext.space.subnet import BLOCK_DIMENSIONS
from s4ext.space.values import MAX_BLOCKS


@dataclass(frozen=True)
class Blocks:
    values: dict[str, list[float]]
    """Each per-block dimension's values, in running order."""
    stages: list[int]
    """How many blocks each stage has. Empty for a family without stages."""


def blocks(run: RunState, best: Best) -> Blocks:
    subnet = best.subnet
    values = {name: subnet[name] for name in BLOCK_DIMENSIONS if name in subnet}
    if len(subnet["mlp_ratio"]) == subnet["depth"]:
        # The family is not built then: a decoder's would look for its backbone.
        return Blocks(values, [])
    family = Family.from_dict(run.config["family"])
    numbers = outline_of(family, subnet["embed_dim"], subnet["depth"]).blocks
    return Blocks(values, list(Counter(number // MAX_BLOCKS for number in numbers).values()))


def loading_lines(run: RunState, best: Best) -> str:
    """Loads the final model or, while there is none, the subnet with its inherited weights."""
    if run.has_model:
        loading = [f"model = s4ext.load_model({str(run.folder)!r})"]
    else:
        assert run.search
        supernet = str(run.folder / Path(run.search["weights"]).parent)
        arguments = ", ".join(f"{name}={value}" for name, value in best.subnet.items())
        loading = [
            f"supernet = s4ext.Supernet.load({supernet!r})",
            f"subnet = s4ext.Subnet({arguments})",
            "model = supernet.extract(subnet).eval()",
        ]
    return "\n".join(["import s4ext", "", *loading])
