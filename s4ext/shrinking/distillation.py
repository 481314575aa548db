"""Trains a small model, briefly, to give the original's outputs and its last tokens."""

from __future__ import annotations

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from s4ext.data.source import ImageSource
from s4ext.ops.pytorch import PYTORCH
from s4ext.refitting.moments import variance
from s4ext.refitting.runner import Runner
from s4ext.refitting.views import Views
from s4ext.seeding import derive_seed
from s4ext.steps.refit import Writer
from s4ext.steps.units import Refittable
from s4ext.supernet import Model, Supernet
from s4ext.supernet.network import LiveWeights

_BATCH = 64
_ELEMENTS_AT_ONCE = 2**21
_LEARNING_RATE, _WARM_UP = 2e-4, 0.05
_TOKEN_WEIGHT = 1.0
_MOST_EPOCHS, _MACS = 30, 3e13
_MOST_VIEWS = 4096
_DAMPING, _READER_SPREAD, _BETAS = 0.1, 1.0, (0.9, 0.98)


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
        self._layers = _whitened_layers(student, supernet, self._spreads(), dtype)
        self._optimiser = torch.optim.Adam(
            [layer.change for layer in self._layers], betas=_BETAS, fused=True
        )

    @torch.no_grad()
    def _spreads(self) -> dict[str, float]:
        """For each layer, the standard deviation of what it writes to, in a typical token."""
        x, spreads = Views(self._images, self._student, 8, self._seed).read(torch.arange(8)), {}
        for step in self._whole:
            x = self._teacher.run(step, x)
            if isinstance(step, Refittable):
                spreads[step.writer] = float(variance(x).median().sqrt())
                spreads[step.reader] = _READER_SPREAD
        return spreads | {"head": float(x.float().std())}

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
        weights = LiveWeights(self._student)
        # On a CPU, the fused attention's backward pass is several times slower in 16 bits.
        attention = sdpa_kernel(SDPBackend.MATH) if x.is_cpu else nullcontext()
        with attention, torch.autocast(x.device.type, torch.bfloat16, self._dtype != torch.float32):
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


class _WhitenedLayer:
    """Lets an optimiser step on a layer as if its inputs were centred and white.

    A few directions hold most of an input's variance. A plain step that is small enough for those
    does nothing in the rest, where a refitted layer has most to learn.
    """

    def __init__(
        self, layer: nn.Module, mean: Tensor, covariance: Tensor, spread: float, dtype: torch.dtype
    ) -> None:
        self._weight, self._bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        identity = torch.eye(len(mean)).to(covariance)
        damped = covariance + _DAMPING * covariance.diagonal().mean().clamp(min=1e-3) * identity
        whiten = torch.linalg.solve_triangular(torch.linalg.cholesky(damped), identity, upper=False)
        whiten = torch.block_diag(whiten, identity[:1, :1])
        whiten[:-1, -1] = -whiten[:-1, :-1] @ mean.to(whiten)
        whiten *= spread / len(whiten) ** 0.5
        self._whiten, self._mean = whiten[:-1, :-1].to(dtype), mean.float()
        self._bias_scale = float(whiten[-1, -1])
        self.change = self._weight.new_zeros(len(self._weight), len(whiten))

    def take_gradient(self) -> None:
        weight, bias = self._weight.grad, self._bias.grad
        assert weight is not None and bias is not None
        centred = weight.addr_(bias, self._mean, alpha=-1).to(self._whiten.dtype)
        self.change.grad = torch.cat(
            [centred @ self._whiten.T, self._bias_scale * bias[:, None]], 1
        )

    def apply_change(self) -> None:
        change = (self.change[:, :-1].to(self._whiten.dtype) @ self._whiten).float()
        self._weight += change
        self._bias += self._bias_scale * self.change[:, -1] - change @ self._mean
        self.change.zero_()


def _whitened_layers(student, supernet, spreads, dtype):
    whole, layers = supernet.state_dict(), []
    for step in supernet.family.steps(student.subnet):
        for refit in step.refits():
            if refit.inputs:
                mean, matrix = refit.narrowed(whole.__getitem__).values()
                matrix = matrix.double()
                covariance = matrix @ matrix.T if isinstance(refit, Writer) else matrix
                layers.append(
                    _WhitenedLayer(
                        student.get_submodule(refit.name),
                        mean,
                        covariance,
                        spreads[refit.name],
                        dtype,
                    )
                )
    return layers
