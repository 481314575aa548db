"""A training's state after its latest epoch, so that a run which is cut off can carry on."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.pipeline.journal import Record
from s4ext.supernet.storage import DAMAGE, load_tensors, save_tensors
from s4ext.training import Epoch

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    architecture: Record
    epochs: list[Epoch]
    state: dict[str, Tensor]

    def save(self, path: Path) -> None:
        epochs = [asdict(epoch) for epoch in self.epochs]
        header = {"format": FORMAT, "architecture": self.architecture, "epochs": epochs}
        save_tensors(self.state, path, header)


def load_checkpoint(path: Path, architecture: Record) -> Checkpoint | None:
    """None unless a training of this architecture has left one."""
    if not path.exists():
        return None
    try:
        state, header = load_tensors(path, FORMAT)
        if header["architecture"] != architecture:
            return None
        return Checkpoint(architecture, [Epoch(**epoch) for epoch in header["epochs"]], state)
    except DAMAGE:
        raise S4Error(f"{path} is damaged: delete it, and that training starts again") from None
