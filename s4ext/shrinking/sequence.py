"""Refits a subnet's layers one after another, so that later blocks correct earlier ones.

The subnet and the original run side by side. Each reader is fitted to see what the original's sees,
and each writer to land the stream on the original's. Thousands of inputs are fitted in all, which
overfits easily. So each fit is a correction to the supernet's own layer, with a ridge, or no
correction at all, as held-out images prefer. That still leaves late blocks, whose tokens are much
alike within an image, to learn a few hundred images by heart. So the fit ends at the depth at which
the held-out outputs were closest to the original's, and the rest keeps the supernet's layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.source import ImageSource
from s4ext.evaluation import metrics
from s4ext.refitting.moments import Moments, TokenSampler, variance
from s4ext.refitting.runner import Runner, batch_size
from s4ext.refitting.supernet import OnStep, ignore_steps
from s4ext.refitting.views import Views
from s4ext.space import Subnet
from s4ext.steps.head import Head
from s4ext.steps.refit import Reader
from s4ext.steps.step import Step
from s4ext.steps.units import Refittable, Skipped
from s4ext.supernet import Model, Supernet

_STREAM_BYTES = 5 * 2**28
_MOST_VIEWS, _VIEWS_AN_IMAGE, _MOST_HELD_OUT = 6000, 8, 256
# A reader has few inputs, so some of the views are enough.
_READER_VIEWS = 1500
# As shares of the inputs' mean variance.
_RIDGES = (1e-3, 1e-2, 1e-1, 1, 10)
# The outputs are compared after this many steps. The fit stops once they are this much worse.
_STEPS_A_CHECK, _WORSE, _TEMPERATURE = 4, 1.15, 2


@dataclass
class _Streams:
    """One batch, as it leaves the same step of both models."""

    ours: Tensor
    theirs: Tensor


Rows = Callable[[_Streams], tuple[Tensor, Tensor, Tensor]]
"""A layer's inputs, what its outputs lack, and each row's weight."""


@torch.no_grad()
def refitted_in_sequence(
    supernet: Supernet,
    subnet: Subnet,
    images: ImageSource,
    held_out: ImageSource,
    *,
    views: int | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    on_step: OnStep = ignore_steps,
) -> Model:
    """The subnet's model, refitted on `images` to follow the supernet's largest subnet."""
    steps = supernet.steps(supernet.space.largest)
    elements = max(step.output_elements for step in steps if isinstance(step, Refittable))
    room = _STREAM_BYTES // (2 * elements * dtype.itemsize)
    kept_out = min(len(held_out), _MOST_HELD_OUT, max(room // 8, 1))
    views = views or min(_MOST_VIEWS, _VIEWS_AN_IMAGE * len(images), max(room - kept_out, 1))
    fit = _Fit(supernet, supernet.extract(subnet).eval(), seed, dtype)
    fit.run(
        Views(images, supernet, views, seed), Views(held_out, supernet, kept_out, seed), on_step
    )
    return fit.model


def _outputs(runner: Runner, steps: Sequence[Step], batches: Iterable[Tensor]) -> Tensor:
    return torch.cat(
        [reduce(lambda x, step: runner.run(step, x), steps, x) for x in batches]
    ).float()


class _Fit:
    def __init__(self, supernet: Supernet, model: Model, seed: int, dtype: torch.dtype) -> None:
        self.model, self._supernet, self._dtype = model, supernet, dtype
        self._ours, self._whole = model.state_dict(), supernet.state_dict()
        self._steps = model.steps(model.subnet)
        self._sampler = TokenSampler(model, self._steps, seed)
        self._fitted: list[_Streams] = []
        self._held_out: list[_Streams] = []

    def run(self, views: Views, held_out: Views, on_step: OnStep) -> None:
        whole = self._supernet.steps(self._supernet.space.largest)
        pairs = list(zip(self._steps, whole, strict=True))
        first = next(i for i, step in enumerate(whole) if isinstance(step, Refittable))
        ours, theirs = self._runners()
        for batches, own in ((self._fitted, views), (self._held_out, held_out)):
            for x in own.batches(batch_size(whole)):
                batches.append(batch := _Streams(x, x))
                for step, original in pairs[:first]:
                    batch.ours = ours.run(step, batch.ours)
                    batch.theirs = theirs.run(original, batch.theirs)
        aims = _outputs(theirs, whole[first:], (batch.theirs for batch in self._held_out))
        del ours, theirs
        measure = metrics.divergence(aims, self.model.family.outputs_features, _TEMPERATURE).of

        def divergence(done: int) -> float:
            streams = (batch.ours for batch in self._held_out)
            outputs = _outputs(self._runners()[0], self._steps[done:], streams)
            return float(measure(outputs, aims).mean())

        least, before = divergence(first), dict[str, Tensor]()
        for index, (step, original) in enumerate(pairs[first:], first):
            before |= {name: self._ours[name].clone() for name in step.shapes()}
            self._advance(index, step, original)
            on_step(done := index + 1, len(pairs))
            if (done - first) % _STEPS_A_CHECK and done < len(pairs):
                continue
            if (now := divergence(done)) <= least:
                least, before = now, {}
            elif not now < _WORSE * least:
                break
        self.model.load_state_dict(before, strict=False)

    def _runners(self) -> tuple[Runner, Runner]:
        """New ones, since a runner keeps the weights that it has read."""
        return Runner(self.model, self._dtype), Runner(self._supernet, self._dtype)

    def _advance(self, index: int, step: Step, original: Step) -> None:
        if isinstance(step, Refittable | Head) and step.reader:
            assert isinstance(original, Refittable | Head)
            self._fit_reader(index, step, original)
        theirs = self._runners()[1]
        for batch in self._fitted + self._held_out:
            batch.theirs = theirs.run(original, batch.theirs)
        if isinstance(step, Refittable | Skipped):
            self._fit_writer(index, step)
        ours = self._runners()[0]
        for batch in self._fitted + self._held_out:
            batch.ours = ours.run(step, batch.ours)

    def _fit_reader(self, index: int, step: Refittable | Head, original: Refittable | Head) -> None:
        """Fits a map from our norm's output to the original's, and puts it before its layer."""
        name, (ours, theirs) = str(step.reader), self._runners()
        identity = torch.eye(original.width, device=self._fitted[0].ours.device)
        stored = self._whole | {f"{name}.weight": identity, f"{name}.bias": 0 * identity[0]}
        matrix, shift = Reader(name, step.width).parameters(stored.__getitem__).values()

        def rows(batch: _Streams) -> tuple[Tensor, Tensor, Tensor]:
            x, y, shares = batch.ours, batch.theirs, identity[0, :1]
            if isinstance(step, Refittable):
                sample = self._sampler(index, x)
                x, y, shares = sample(x), sample(y), sample.shares
            x, y = step.normed(ours.plain, x), original.normed(theirs.plain, y)
            return x, y - F.linear(x, matrix.to(x.dtype), shift.to(x.dtype)), shares

        every = len(self._fitted) * len(self._fitted[0].ours) // _READER_VIEWS
        some = self._fitted[:: max(every, 1)] if isinstance(step, Refittable) else self._fitted
        more_matrix, more_shift = self._correction(rows, some)
        own_weight, own_bias = self._ours[f"{name}.weight"], self._ours[f"{name}.bias"]
        weight = self._whole[f"{name}.weight"]
        weight = step.own_rows(weight) if isinstance(step, Refittable) else weight
        own_weight += weight @ more_matrix
        own_bias += (weight @ more_shift).reshape(len(own_bias), -1).sum(1)

    def _fit_writer(self, index: int, step: Refittable | Skipped) -> None:
        runner = self._runners()[0]
        bias = self._ours[f"{step.writer}.bias"]
        weight = self._ours.get(f"{step.writer}.weight", bias.new_empty(len(bias), 0))
        rounded = weight.to(self._dtype)

        def rows(batch: _Streams) -> tuple[Tensor, Tensor, Tensor]:
            sample = self._sampler(index, batch.ours)
            x, aim = sample(batch.ours), sample(batch.theirs)[..., : step.width]
            inner = (
                x[..., :0] if isinstance(step, Skipped) else runner.inner(step, batch.ours, sample)
            )
            y = (x + bias).add_(F.linear(inner, rounded))
            # A ViT makes a few tokens huge, and the two models may pick different ones. By either
            # variance alone, the fit would learn to make none, or to make them everywhere.
            spread = torch.maximum(variance(y), variance(aim))
            lack = aim - y
            if step.width < batch.theirs.shape[-1]:
                # The dropped components add a constant to the first channels, which norms remove.
                lack -= lack.mean(-1, keepdim=True)
            return inner, lack, sample.shares / spread

        more_weight, more_bias = self._correction(rows, self._fitted)
        weight += more_weight
        bias += more_bias

    def _moments(self, rows: Rows, batches: Iterable[_Streams]) -> tuple[int, Tensor, Tensor]:
        moments = Moments(self._dtype)
        for inputs, lack, weights in map(rows, batches):
            moments.add(torch.cat([inputs, lack.to(inputs.dtype)], -1), weights)
        return inputs.shape[-1], *moments.result()

    def _correction(self, rows: Rows, batches: list[_Streams]) -> tuple[Tensor, Tensor]:
        """The weight and bias to add to a layer."""
        k, mean, covariance = self._moments(rows, batches)
        _, other_mean, other = self._moments(rows, self._held_out)

        def fit(ridge: float) -> tuple[Tensor, Tensor]:
            gram = covariance[:k, :k].clone()
            gram.diagonal().add_(ridge * gram.diagonal().mean().clamp(min=1e-6))
            weight = torch.cholesky_solve(covariance[:k, k:], torch.linalg.cholesky(gram)).T
            return weight, mean[k:] - weight @ mean[:k]

        def held_out_error(layer: tuple[Tensor, Tensor]) -> float:
            weight, bias = layer
            offset = other_mean[k:] - weight @ other_mean[:k] - bias
            spread = (weight @ other[:k, :k] - 2 * other[k:, :k]) * weight
            return float(spread.sum() + offset.square().sum())

        nothing = torch.zeros_like(covariance[k:, :k]), torch.zeros_like(mean[k:])
        weight, bias = min([nothing, *map(fit, _RIDGES)], key=held_out_error)
        return weight.float(), bias.float()
