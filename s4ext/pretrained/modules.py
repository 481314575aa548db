"""Reads a pretrained ViT from a module, which may subclass it, adapt it or wrap it.

The module is run on one image. That shows what follows the ViT, and gives the output that the
converted model must give too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.hub import full_name
from s4ext.pretrained import timm_vit, transformers_vit
from s4ext.pretrained.filling import filled
from s4ext.pretrained.original import (
    KNOWN,
    LAYER,
    Architecture,
    Original,
    check_head_inputs,
    from_timm_layout,
    unsupported,
)
from s4ext.space import Subnet
from s4ext.supernet import Model

# Of the output's norm. Rounding in float32 is a hundred times less.
_TOLERANCE = 3e-4
_FINAL_NORMS = ("norm", "fc_norm")


@dataclass(frozen=True)
class _Stage:
    """A module with parameters that ran after the ViT's final norm."""

    name: str
    module: nn.Module
    input: Tensor
    output: Tensor


@dataclass
class _Trace:
    shapes: dict[nn.Module, tuple[torch.Size, torch.Size]] = field(default_factory=dict)
    """Of each module's input and output."""
    stages: list[_Stage] = field(default_factory=list)


def read_module(module: nn.Module, origin: str) -> Original:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    vit, architecture = _found(module, origin)
    pixels = architecture.preprocessing
    channels = next(p for p in vit.parameters() if p.dim() == 4).shape[1]
    shape = 1, channels, pixels.image_size, pixels.image_size
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    read = partial(_read, module, vit, architecture, image, origin)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _evaluating(module):
        try:
            return _in_float32_on_the_cpu(module, read)
        except S4Error:
            raise
        except Exception as error:
            raise S4Error(
                f"{origin}, a {type(module).__name__}, cannot be run on a batch of images "
                f"({type(error).__name__}: {error!s:.200}): pass the ViT inside it"
            ) from error


def _found(module: nn.Module, origin: str) -> tuple[nn.Module, Architecture]:
    parts = dict(module.named_modules())
    # Not getattr, which wrappers pass on to what they wrap.
    held = {name: vars(part).get("config") for name, part in parts.items()}
    configs = {name: config for name, config in held.items() if hasattr(config, "model_type")}
    vits = [
        name
        for name, part in parts.items()
        if isinstance(part, VisionTransformer)
        or (name in configs and hasattr(part._modules.get("embeddings"), "cls_token"))
    ]
    if len(vits) > 1:
        raise S4Error(f"{origin} holds the ViTs {vits[0]} and {vits[1]}: pass one")
    if not vits:
        raise timm_vit.not_a_vit(module, origin)
    if vits[0] not in configs:
        wrappers = [config for config in configs.values() if config.model_type == "timm_wrapper"]
        settings = wrappers[0].to_dict() if wrappers else None
        return parts[vits[0]], timm_vit.of_model(parts[vits[0]], origin, settings)
    config: Any = configs[vits[0]]
    homes = [full_name(config.name_or_path)] if config.name_or_path else []
    return parts[vits[0]], transformers_vit.of_config(config.to_dict(), origin, homes)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Without `eval()`, in which some adapters merge themselves into the caller's weights."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


class _Holder(nn.ModuleList):
    def forward(self, work: Callable[[], Original]) -> Original:
        return work()


def _in_float32_on_the_cpu(module: nn.Module, work: Callable[[], Original]) -> Original:
    """Swaps the module's tensors for that long, since not every module can be copied."""
    holder = _Holder([module])
    tensors = {
        name: value.to("cpu", torch.float32 if value.is_floating_point() else None)
        for name, value in (*holder.named_parameters(), *holder.named_buffers())
    }
    return torch.func.functional_call(holder, tensors, (work,))


def _read(
    module: nn.Module, vit: nn.Module, architecture: Architecture, image: Tensor, origin: str
) -> Original:
    parts = vit.named_modules(remove_duplicate=False)
    named = {architecture.renamed(name): part for name, part in parts}
    norms = [named.get(name) for name in _FINAL_NORMS]
    norm = next((each for each in norms if not isinstance(each, nn.Identity)), None)
    with _traced(module, norm, named.get("pooler")) as trace:
        output = _first_token(module(image.clone()))

    layers = {name: part for name, part in named.items() if LAYER.fullmatch(name)}
    inside = tuple(f"{name}." for name in layers)
    parameters = vit.named_parameters(remove_duplicate=False)
    state: dict[str, Tensor] = {
        name: value
        for name, value in ((architecture.renamed(name), value) for name, value in parameters)
        if (KNOWN.fullmatch(name) or name.startswith(("blocks.", "dist_token")))
        and not name.startswith((*inside, "head."))
    }
    for name, layer in layers.items():
        state |= _affine(name, layer, *trace.shapes[layer])
    if trace.stages:
        check_head_inputs(trace.stages[0].input.shape[-1], architecture.width, origin)
        state |= _head(trace.stages, origin)
    original = from_timm_layout(state, architecture, origin)
    features = trace.stages[0].input if trace.stages else output
    for pool in sorted(("cls", "mean"), key=architecture.pool.__ne__):
        pooled = replace(original, family=replace(original.family, pool=pool))
        if _gives(pooled, image, features, output, origin):
            return pooled
    raise S4Error(
        f"{origin}, a {type(module).__name__}, computes something other than a plain ViT with a "
        "linear head, which s4ext cannot represent: pass the ViT inside it, or a plain one"
    )


@contextmanager
def _traced(
    module: nn.Module, norm: nn.Module | None, pooler: nn.Module | None
) -> Iterator[_Trace]:
    trace = _Trace()
    # For each module that is running: its input, and whether it began after the norm.
    running: list[tuple[Any, bool]] = []

    def enter(part: nn.Module, arguments: tuple[Any, ...]) -> None:
        given, is_late = next(iter(arguments), None), norm in trace.shapes
        # A copy, since a later layer may work in place.
        running.append((given.clone() if is_late and torch.is_tensor(given) else given, is_late))

    def leave(name: str, part: nn.Module, _: Any, output: Any) -> None:
        given, is_late = running.pop()
        if not (isinstance(given, Tensor) and isinstance(output, Tensor)):
            return
        trace.shapes[part] = given.shape, output.shape
        is_outermost = is_late and not running[-1][1]
        if is_outermost and part is not pooler and next(part.parameters(), None) is not None:
            trace.stages.append(_Stage(name, part, _first_token(given), _first_token(output)))

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        yield trace


def _first_token(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    output = output[0] if isinstance(output, tuple | list) else output
    return (output[:, 0] if output.dim() == 3 else output).clone()


def _affine(name: str, layer: Any, given: torch.Size, result: torch.Size) -> dict[str, Tensor]:
    """A layer's weight and bias. An adapted one shows them in its answers to unit inputs."""
    if type(layer) in (nn.Linear, nn.Conv2d):
        weight, bias = layer.weight, layer.bias
    else:
        is_image = len(given) == 4
        patch = given[-1] // result[-1]
        shape = torch.Size((given[1], patch, patch) if is_image else given[-1:])
        units = F.pad(torch.eye(shape.numel()), (0, 0, 1, 0))
        # As tokens of one image, where the layer takes tokens.
        answers = layer(units.view(*[1] * (len(given) == 3), -1, *shape)).view(len(units), -1)
        bias = answers[0]
        weight = (answers[1:] - bias).T.reshape(-1, *shape).contiguous()
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})


def _head(stages: list[_Stage], origin: str) -> dict[str, Tensor]:
    """Linear layers in a row are one linear layer."""
    weight = bias = None
    for stage in stages:
        own = _affine("own", stage.module, stage.input.shape, stage.output.shape)
        matrix = own["own.weight"]
        shift = own.get("own.bias", torch.zeros(len(matrix)))
        if not _close(F.linear(stage.input, matrix, shift), stage.output):
            raise unsupported(origin, f"a head that is not linear ({stage.name})")
        if weight is not None and len(weight) != matrix.shape[1]:
            raise unsupported(origin, f"a second head ({stage.name})")
        weight = matrix if weight is None else matrix @ weight
        bias = shift if bias is None else matrix @ bias + shift
    assert weight is not None and bias is not None
    return {"head.weight": weight, "head.bias": bias}


def _gives(
    original: Original, image: Tensor, features: Tensor, output: Tensor, origin: str
) -> bool:
    """The features count too, since a head that is still zero would hide any difference."""
    limits: dict[str, Any] = original.limits
    tensors, width = original.tensors, limits["embed_dim"]
    family = replace(original.family, num_classes=width, image_size=image.shape[-1])
    headless = {"head.weight": torch.eye(width), "head.bias": torch.zeros(width)}
    headless["pos_embed"] = original.positions(family)
    ours = filled(lambda: Model(family, Subnet(**limits)), tensors | headless, origin)(image)
    if "head.weight" not in tensors or not _close(ours, features):
        return _close(ours, features)
    logits = F.linear(features, tensors["head.weight"], tensors["head.bias"])
    forms = logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
    return any(_close(form, output) for form in forms)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
