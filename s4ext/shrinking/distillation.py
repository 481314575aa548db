"""Trains a small model, briefly, to give the original's outputs and its last tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from s4ext.data.source import ImageSource
from s4ext.refitting.moments import variance
from s4ext.refitting.runner import Runner
from s4ext.refitting.views import Views
from s4ext.seeding import derive_seed
from s4ext.shrinking.alignment import on_grid, outputs_and_tokens, resized
from s4ext.shrinking.tokens import without_tokens
from s4ext.shrinking.whitening import WhitenedLayer
from s4ext.steps.refit import Writer
from s4ext.steps.units import Refittable
from s4ext.supernet import Model, Supernet
from s4ext.supernet.network import LiveWeights

_BATCH, _ELEMENTS_AT_ONCE = 32, 2**21
_LEARNING_RATE, _WARM_UP, _BETAS = 1e-3, 0.05, (0.9, 0.98)
_MOST_EPOCHS, _MACS, _MOST_VIEWS = 30, 1.2e13, 4096


def default_epochs(original: Model, images: int) -> int:
    """As many as run the original for a fixed number of multiply-adds: minutes on a CPU."""
    (macs,) = original.family.count_macs([original.subnet])
    return max(min(round(_MACS / macs / min(images, _MOST_VIEWS)), _MOST_EPOCHS), 1)


class Distillation:
    """Trains `student` in place. An epoch is a random crop of each image, or of 4,096 of them.

    The student may take smaller images and merge tokens. `supernet` has neither dimension.
    """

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
        self._supernet, self._seed, self._dtype, self.epoch = supernet, seed, dtype, 0
        self._teacher, self._whole = Runner(supernet, dtype), supernet.steps(supernet.space.largest)
        self._steps = student.steps(student.subnet)
        self._layers = list(self._whitened_layers(supernet))
        changes = [layer.change for layer in self._layers]
        self._optimiser = torch.optim.Adam([{"params": changes}], betas=_BETAS, fused=True)

    @torch.no_grad()
    def _whitened_layers(self, supernet: Supernet) -> Iterator[WhitenedLayer]:
        """Those that the supernet refits, by its statistics. Embeddings and norms stay fixed."""
        x = next(Views(self._images, supernet, 8, self._seed).batches(8))
        stored, steps = supernet.state_dict(), supernet.steps(without_tokens(self._student.subnet))
        for step, original in zip(steps, self._whole, strict=True):
            x = self._teacher.run(original, x)
            for refit in step.refits():
                layer = self._student.get_submodule(refit.name)
                is_writer = isinstance(refit, Writer)
                # A skipped branch has no weight, and a head on two pooled vectors has two.
                if not refit.inputs or layer.get_parameter("weight").dim() != 2:
                    continue
                mean, matrix = (
                    each.double() for each in refit.narrowed(stored.__getitem__).values()
                )
                # A stream can have any scale, while what enters an activation has about 1.
                is_inner = isinstance(step, Refittable) and not is_writer
                spread = 1 if is_inner else float(variance(x).median().sqrt())
                covariance = matrix @ matrix.T if is_writer else matrix
                yield WhitenedLayer(layer, mean, covariance, spread, self._dtype)

    def run_epoch(self) -> float:
        """Gives the mean loss."""
        total = len(self._images)
        count = min(total, _MOST_VIEWS)
        seed = derive_seed(self._seed, self.epoch)
        views = Views(self._images, self._supernet, 2 * total + count, seed)
        batches = (2 * total + torch.arange(count)).tensor_split(math.ceil(count / _BATCH))
        at_once = max(_ELEMENTS_AT_ONCE // max(step.output_elements for step in self._whole), 2)
        losses = []
        for number, batch in enumerate(batches):
            done = (self.epoch + (number + 0.5) / len(batches)) / self._epochs
            for x in views.read(batch).split(at_once):
                loss = self._loss(x) * (len(x) / len(batch))
                loss.backward()
                losses.append(loss.detach())
            self._step(_LEARNING_RATE * min(done / _WARM_UP, 1 - done))
        self.epoch += 1
        return float(torch.stack(losses).sum()) / len(batches)

    @torch.no_grad()
    def _step(self, rate: float) -> None:
        for layer in self._layers:
            layer.take_gradient()
        torch.nn.utils.clip_grad_norm_([layer.change for layer in self._layers], 1)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        for layer in self._layers:
            layer.apply_change()
        self._student.zero_grad()

    def _loss(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            theirs = x
            for step in self._whole[:-1]:
                theirs = self._teacher.run(step, theirs)
            aim = self._teacher.run(self._whole[-1], theirs).float()
        weights, family = LiveWeights(self._student), self._student.family
        x = resized(x, family.image_size)
        # On a CPU, the fused attention's backward pass is several times slower in 16 bits.
        attention = sdpa_kernel(SDPBackend.MATH) if x.is_cpu else nullcontext()
        with attention, torch.autocast(x.device.type, torch.bfloat16, self._dtype != torch.float32):
            outputs, x = outputs_and_tokens(self._steps, weights, x)
        outputs, width = outputs.float(), x.shape[-1]
        ours, theirs = (F.layer_norm(each[..., :width].float(), (width,)) for each in (x, theirs))
        theirs = on_grid(theirs, ours.shape[1], getattr(family, "prefix_tokens", 0))
        errors = (ours - theirs).square().mean((0, 2))
        if family.outputs_features:
            divergence = 2 * (1 - F.cosine_similarity(outputs, aim)).mean()
        else:
            divergence = F.kl_div(outputs.log_softmax(1), aim.softmax(1), reduction="batchmean")
        return divergence + errors[0] + errors.mean()

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._student.state_dict().items()}
        for place, own in self._optimiser.state_dict()["state"].items():
            state |= {f"adam/{place}/{key}": tensor for key, tensor in own.items()}
        return state | {"epoch": torch.tensor(self.epoch)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.epoch = int(state["epoch"])
        self._student.load_state_dict({k: state[f"model/{k}"] for k in self._student.state_dict()})
        saved = self._optimiser.state_dict()
        for name, tensor in state.items():
            if name.startswith("adam/"):
                _, place, key = name.split("/")
                saved["state"].setdefault(int(place), {})[key] = tensor
        self._optimiser.load_state_dict(saved)
