"""Trains a small model, briefly, to give the original's outputs and its last tokens."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.source import ImageSource
from s4ext.ops.pytorch import PYTORCH
from s4ext.refitting.runner import Runner
from s4ext.refitting.views import Views
from s4ext.seeding import derive_seed
from s4ext.steps.units import Refittable
from s4ext.supernet import Model, Supernet
from s4ext.supernet.network import LiveWeights

_BATCH = 64
_ELEMENTS_AT_ONCE = 2**21
_LEARNING_RATE, _WARM_UP = 2e-4, 0.05
_TOKEN_WEIGHT = 1.0
_MOST_EPOCHS, _MACS = 30, 3e13
_MOST_VIEWS = 4096
_MUON = True


def default_epochs(original: Model, images: int) -> int:
    """As many as run the original for a fixed number of multiply-adds: minutes on a CPU."""
    (macs,) = original.family.count_macs([original.subnet])
    return max(min(round(_MACS / macs / min(images, _MOST_VIEWS)), _MOST_EPOCHS), 1)


class Distillation:
    """Trains `student` in place. An epoch is a random crop of each image, or of 4,096 of them."""

    def __init__(
        self,
        student: Model,
        supernet: Supernet,
        images: ImageSource,
        epochs: int,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._student, self._images, self._epochs = student, images, epochs
        self._seed, self._dtype, self.epoch = seed, dtype, 0
        self._teacher, self._whole = Runner(supernet, dtype), supernet.steps(supernet.space.largest)
        self._steps = student.steps(student.subnet)
        branches = [step for step in self._steps if isinstance(step, Refittable)]
        names = {f"{name}.weight" for step in branches for name in (step.reader, step.writer)}
        own = dict(student.named_parameters())
        self._optimisers: list[torch.optim.Optimizer] = []
        if names and _MUON:
            matrices = [own.pop(name) for name in sorted(names)]
            self._optimisers.append(
                torch.optim.Muon(
                    matrices, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
                )
            )
        self._optimisers.append(torch.optim.AdamW(own.values(), weight_decay=0, fused=True))
        self._scales = []
        for optimiser in self._optimisers:
            params = optimiser.param_groups.pop()["params"]
            for p in params:
                optimiser.add_param_group(
                    {
                        "params": [p],
                        "scale": float(p.detach().square().mean().sqrt().clamp(min=1e-3)),
                    }
                )

    def run_epoch(self) -> float:
        """Gives the mean loss."""
        total = len(self._images)
        count = min(total, _MOST_VIEWS)
        seed = derive_seed(self._seed, self.epoch)
        views = Views(self._images, self._student, 2 * total + count, seed)
        batches = (2 * total + torch.arange(count)).tensor_split(math.ceil(count / _BATCH))
        at_once = max(_ELEMENTS_AT_ONCE // max(step.output_elements for step in self._whole), 2)
        losses = []
        for number, batch in enumerate(batches):
            done = (self.epoch + (number + 0.5) / len(batches)) / self._epochs
            for x in views.read(batch).split(at_once):
                loss = self._loss(x) * (len(x) / len(batch))
                loss.backward()
                losses.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1)
            for optimiser in self._optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = (
                        _LEARNING_RATE * min(done / _WARM_UP, 1 - done) * group["scale"] / 0.03
                    )
                optimiser.step()
                optimiser.zero_grad()
        self.epoch += 1
        return float(torch.stack(losses).sum()) / len(batches)

    def _loss(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            theirs = x
            for step in self._whole[:-1]:
                theirs = self._teacher.run(step, theirs)
            aim = self._teacher.run(self._whole[-1], theirs).float()
        weights = LiveWeights(self._student)
        with torch.autocast(x.device.type, torch.bfloat16, self._dtype != torch.float32):
            for step in self._steps[:-1]:
                x = step.run(PYTORCH, weights, x)
            outputs = self._steps[-1].run(PYTORCH, weights, x).float()
        width = x.shape[-1]
        ours, theirs = (F.layer_norm(each[..., :width].float(), (width,)) for each in (x, theirs))
        errors = (ours - theirs).square().mean((0, 2))
        if self._student.family.outputs_features:
            divergence = 2 * (1 - F.cosine_similarity(outputs, aim)).mean()
        else:
            divergence = F.kl_div(outputs.log_softmax(1), aim.softmax(1), reduction="batchmean")
        return divergence + _TOKEN_WEIGHT * (errors[0] + errors.mean())

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._student.state_dict().items()}
        for number, optimiser in enumerate(self._optimisers):
            for place, own in optimiser.state_dict()["state"].items():
                state |= {f"{number}/{place}/{key}": tensor for key, tensor in own.items()}
        return state | {"epoch": torch.tensor(self.epoch)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        self._student.load_state_dict({k: state[f"model/{k}"] for k in self._student.state_dict()})
        for number, optimiser in enumerate(self._optimisers):
            saved = optimiser.state_dict()
            for name, tensor in state.items():
                if name.startswith(f"{number}/"):
                    _, place, key = name.split("/")
                    saved["state"].setdefault(int(place), {})[key] = tensor
            optimiser.load_state_dict(saved)
