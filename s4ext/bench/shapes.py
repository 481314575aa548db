"""Each back end's time on each call shape of a workload, measured as `auto` measures it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Column, Table

from s4ext.bench.contest import Setting
from s4ext.bench.workloads import Workload
from s4ext.errors import BackendError
from s4ext.evaluation.census import census
from s4ext.evaluation.contenders import CONTENDERS
from s4ext.evaluation.probe import ProbeError, probe


@dataclass(frozen=True)
class ShapeRow:
    shape: str
    batch: int
    seconds: dict[str, float]
    """For one call, of each back end that passed its check."""
    faults: dict[str, str]
    fastest: str


def time_shapes(workload: Workload, setting: Setting) -> list[ShapeRow]:
    """Anew, whatever verdicts are kept."""
    device, dtype, supernet = setting.device, setting.dtype, workload.supernet(setting.device)
    uses = census(supernet, supernet.covering_subnets, dtype, share=True)
    images = workload.sizes(device).images_for_many
    batches = {shape: images * uses[shape].batch_per_image for shape in sorted(uses)}
    try:
        verdicts = dict(probe(batches, device, dtype))
    except ProbeError as error:
        raise BackendError(f"the kernels could not be timed on {device}: {error}") from None
    return [
        ShapeRow(
            str(shape), v.batch, v.seconds, v.faults, min(v.seconds, key=v.seconds.__getitem__)
        )
        for shape, v in verdicts.items()
    ]


def shapes_table(title: str, rows: Sequence[ShapeRow]) -> Table:
    names = [name for name in CONTENDERS if any(name in row.seconds | row.faults for row in rows)]
    wins = ", ".join(f"{name} on {sum(row.fastest == name for row in rows)}" for name in names)
    result = Table(
        Column("Shape", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in ("Batch", *names)),
        title=title,
        caption=f"Microseconds for one call. The fastest is {wins}.",
        caption_justify="left",
        box=None,
        pad_edge=False,
    )
    for row in rows:
        cells = dict.fromkeys(row.faults, "FAILED")
        cells |= {name: f"{1e6 * seconds:,.0f}" for name, seconds in row.seconds.items()}
        result.add_row(row.shape, f"{row.batch:,}", *(cells.get(name, "") for name in names))
    return result
