"""A pretrained model's supernet: its weights, reordered, and the statistics that refit them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from s4ext.data.source import ImageSource
from s4ext.errors import S4Error
from s4ext.refitting.keys import order_keys
from s4ext.refitting.moments import SAMPLED_PATCHES, Moments, TokenSampler, variance
from s4ext.refitting.ordering import selection_order
from s4ext.refitting.runner import Runner, batch_size
from s4ext.refitting.stream import Tensors, fold_norm, principal_rotation, rotate
from s4ext.refitting.views import Views
from s4ext.space import SearchSpace
from s4ext.steps.attention import Attention
from s4ext.steps.head import Head
from s4ext.steps.units import Refittable
from s4ext.supernet import Model, Supernet
from s4ext.supernet.network import Network

OnStep = Callable[[int, int], object]
NetworkT = TypeVar("NetworkT", bound=Network)

_MOST_VIEWS, _VIEWS_AN_IMAGE = 2000, 4
# A share of the mean variance. It pulls a refitted layer toward its plain slice.
RIDGE, _SILENT = 1e-3, 1e-6
# The kernels' tiles divide it.
_CHANNEL_STEP = 64
_LEAST_STEPS = 6


def ignore_steps(done: int, total: int) -> None:
    """An `OnStep` that shows nothing."""


def least_images(model: Model) -> int:
    """With fewer, some layer would have more inputs than there are tokens to fit it to."""
    branches = (step for step in model.steps(model.subnet) if isinstance(step, Refittable))
    needed = (-(-step.size * step.unit // min(step.tokens, SAMPLED_PATCHES)) for step in branches)
    return max(16, *needed)


@torch.no_grad()
def refit_supernet(
    original: Model,
    images: ImageSource,
    *,
    views: int | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    on_step: OnStep = ignore_steps,
    ridge: float = RIDGE,
    head_is_trained: bool = True,
) -> tuple[Supernet, dict[str, list[float]]]:
    """The supernet of all that fits within a model whose family goes `by_channels`.

    Its largest subnet computes what the model does, and it shares the tensors that need no change.
    The second result gives, for each block's axis and each of its choices, the share of the
    branch's variance that is lost.
    """
    model = _folded(original)
    count = views or min(_MOST_VIEWS, _VIEWS_AN_IMAGE * len(images))
    readers, writers = _measured(model, Views(images, model, count, seed), seed, dtype, on_step)
    family: Any = model.family
    subnet, tensors, lost = model.subnet, model.state_dict(), {}
    del model
    for step in list(writers):
        lost[step] = _reorder(tensors, step, *writers.pop(step).result(), ridge)
    stream = family.stream_tensors(subnet)
    statistics = {reader: moments.result() for reader, moments in readers.items()}
    for step in lost:
        if isinstance(step, Attention) and _cuts_keys(original):
            order_keys(tensors, step.reader, step.head_dim, *statistics[step.reader])
    if stream is None:
        statistics = {}
    else:
        rotation = principal_rotation(statistics.values(), head_is_trained * tensors["head.weight"])
        stream |= {f"{reader}.weight": -1 for reader in readers}
        stream |= {f"{step.writer}.{part}": 0 for step in lost for part in ("weight", "bias")}
        rotate(tensors, stream, rotation)
        statistics = {
            k: (rotation @ m, rotation @ c @ rotation.T) for k, (m, c) in statistics.items()
        }
    for reader, (mean, covariance) in statistics.items():
        tensors |= {f"{reader}.mean": mean.float(), f"{reader}.covariance": covariance.float()}
    space, whole = whole_space(original), subnet.to_dict()
    errors, shares = {}, iter(lost.values())
    for block in range(len(whole["num_heads"])):
        for axis in (f"num_heads.{block}", f"mlp_channels.{block}"):
            choices = list(space.axes[axis])
            errors[axis] = next(shares)[choices].tolist() if choices[-1] else [0.0]
    names = original.class_names
    return holding(lambda: Supernet(space, original.preprocessing, names), tensors), errors


def whole_space(original: Model) -> SearchSpace:
    """The space of `refit_supernet`."""
    family: Any = original.family
    whole, cuts_width = original.subnet, family.stream_tensors(original.subnet) is not None
    if cuts_width and family.outputs_features:
        family = replace(family, feature_head=True)
    space = SearchSpace(
        replace(family, refit=True),
        embed_dim=_widths(whole.embed_dim) if cuts_width else [whole.embed_dim],
        depth=[whole.depth],
        num_heads=[list(range(heads + 1)) for heads in whole.to_dict()["num_heads"]],
        mlp_channels=[_multiples(channels) for channels in whole.to_dict()["mlp_channels"]],
    )
    return space.extended(key_dim=_key_dims(family.head_dim)) if _cuts_keys(original) else space


def holding(build: Callable[[], NetworkT], tensors: Tensors) -> NetworkT:
    """What `build` makes, with these very tensors. Any that it lacks start as in a new network."""
    with torch.device("meta"):
        network = build()
    device = next(iter(tensors.values())).device
    for step in network.steps(network.covering_subnets[-1]):
        for name, shape in step.statistics().items():
            if name not in tensors:
                tensors[name] = step.initial(name, shape).to(device)
    network.load_state_dict(tensors, assign=True)
    return network.eval()


def _cuts_keys(model: Model) -> bool:
    return getattr(model.family, "has_plain_keys", False)


def _folded(original: Model) -> Model:
    """With plain norms, if its stream can be rotated."""
    family: Any = original.family
    tensors, width = original.state_dict(), original.subnet.embed_dim
    if family.stream_tensors(original.subnet) is None:
        return original
    if "head.weight" not in tensors:
        # A backbone needs a layer that turns its rotated or narrower stream back into features.
        family, identity = replace(family, feature_head=True), torch.eye(width)
        identity = identity.to(tensors["norm.weight"])
        tensors |= {"head.weight": identity, "head.bias": identity.new_zeros(width)}
    for step in family.steps(original.subnet):
        if isinstance(step, Refittable | Head) and step.norm and step.reader:
            fold_norm(tensors, step.norm, step.reader)
    return holding(lambda: Model(family, original.subnet, original.preprocessing), tensors)


def _measured(
    model: Model, views: Views, seed: int, dtype: torch.dtype, on_step: OnStep
) -> tuple[dict[str, Moments], dict[Refittable, Moments]]:
    """The moments of what each reader and each writer reads."""
    steps, runner = model.steps(model.subnet), Runner(model, dtype)
    sampler, size = TokenSampler(model, steps, seed), batch_size(steps)
    writers = {step: Moments(dtype) for step in steps if isinstance(step, Refittable)}
    readers: dict[str, Moments] = {}
    cuts_width = model.family.stream_tensors(model.subnet) is not None
    for number, x in enumerate(views.batches(size)):
        for index, step in enumerate(steps):
            y, shares = runner.run(step, x), torch.ones(1, device=x.device)
            if isinstance(step, Refittable):
                sample = sampler(index, x)
                inner, x, shares = runner.inner(step, x, sample), sample(x), sample.shares
                writers[step].add(inner, shares / variance(sample(y)))
            is_read = cuts_width or (isinstance(step, Attention) and _cuts_keys(model))
            if is_read and isinstance(step, Refittable | Head) and step.reader:
                moments = readers.setdefault(step.reader, Moments(dtype))
                moments.add(step.normed(runner.plain, x), shares)
            x = y
        if not x.isfinite().all():
            raise S4Error("the pretrained model gives NaN or infinity on these images")
        on_step(min((number + 1) * size, len(views)), len(views))
    return readers, writers


def _reorder(
    tensors: Tensors, step: Refittable, mean: Tensor, covariance: Tensor, ridge: float
) -> Tensor:
    """Also stores the writer's statistics. Gives the variance lost by each number of units."""
    variances = covariance.diagonal()
    typical = variances.mean().clamp(min=1e-12)
    # More than the usual ridge would make a unit that never fires look useful.
    variances += typical * (variances / typical / _SILENT).clamp(RIDGE, ridge)
    weight = tensors[f"{step.writer}.weight"].double()
    order = selection_order(covariance, weight, step.unit)
    inputs = (order[:, None] * step.unit + torch.arange(step.unit, device=order.device)).flatten()
    factor = torch.linalg.cholesky(covariance[inputs][:, inputs])
    tensors |= step.reordered(tensors, order)
    tensors[f"{step.writer}.mean"] = mean[inputs].float()
    tensors[f"{step.writer}.factor"] = factor.float().contiguous()
    gains = (weight[:, inputs] @ factor).square().sum(0).view(step.size, -1).sum(1)
    lost = torch.cat([gains.flip(0).cumsum(0).flip(0), gains.new_zeros(1)])
    return lost / lost[0].clamp(min=1e-30)


def _step(whole: int) -> int:
    step = _CHANNEL_STEP
    while step > 1 and whole < _LEAST_STEPS * step:
        step //= 2
    return step


def _multiples(whole: int) -> list[int]:
    return [*range(0, whole, _step(whole)), whole]


def _key_dims(whole: int) -> list[int]:
    """Down to a quarter, in about eight steps of the whole that suit the kernels."""
    step = 1 << max((whole // 8).bit_length() - 1, 0)
    return [own for own in range(whole, 0, -step) if 4 * own >= whole][::-1]


def _widths(whole: int) -> list[int]:
    """Down to a third. A subnet that is smaller still does better with fewer branches."""
    step = _step(whole // 2)
    return [width for width in range(whole, 0, -step) if 3 * width >= whole][::-1]
