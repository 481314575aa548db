"""Reads a pretrained model from a module, which may subclass it, adapt it or wrap it.

The module is run on one image. That shows what follows its last layer, and gives the output that
the converted model must give too.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import ClassifierHead
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.families import Swin, ViT
from s4ext.hub import full_name
from s4ext.pretrained import timm_reader, transformers_reader
from s4ext.pretrained.conversion import from_timm_layout
from s4ext.pretrained.original import KNOWN, LAYER, Architecture, Original, unsupported

# Of the output's norm. Rounding in float32 is a hundred times less.
_TOLERANCE = 3e-4
# What a module may do with a ViT's tokens, for a head that reads one of them and for two.
_POOLS: dict[int, list[dict[str, Any]]] = {
    1: [{"pool": "cls"}, {"pool": "mean"}, {"pool": "mean", "final_norm": False}],
    2: [{"pool": "cls_mean"}],
}


@dataclass(frozen=True)
class _Stage:
    """A module with parameters that ran after the final norm, or after an attention pool."""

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
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _evaluating(module, vit):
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
    held: dict[str, Any] = {name: vars(part).get("config") for name, part in parts.items()}
    configs = {name: config for name, config in held.items() if hasattr(config, "model_type")}
    stems = [name for name in parts if re.search(r"embeddings\.patch_embeddings?$", name)]
    holders = {".".join(name.split(".")[:-2]) for name in stems} & configs.keys()
    vits = [n for n, part in parts.items() if isinstance(part, timm_reader.MODELS) or n in holders]
    if len(vits) > 1:
        raise S4Error(f"{origin} holds the ViTs {vits[0]} and {vits[1]}: pass one")
    if not vits:
        raise timm_reader.unknown_model(module, origin)
    if vits[0] not in configs:
        wrappers = [config for config in configs.values() if config.model_type == "timm_wrapper"]
        settings = wrappers[0].to_dict() if wrappers else None
        return parts[vits[0]], timm_reader.of_model(parts[vits[0]], origin, settings)
    # CLIP's and SigLIP's classes are named in the config around that of their ViT.
    around = (c for name, c in configs.items() if vits[0].startswith(name))
    config = next((c for c in around if c.model_type in ("clip", "siglip")), configs[vits[0]])
    homes = [full_name(config.name_or_path)] if config.name_or_path else []
    settings = config.to_dict() | {"architectures": None}
    return parts[vits[0]], transformers_reader.of_config(settings, origin, homes)


@contextmanager
def _evaluating(module: nn.Module, vit: Any) -> Iterator[None]:
    """Without `eval()`, in which some adapters merge themselves into the caller's weights."""
    changes: list[tuple[Any, str, Any]] = [(part, "training", False) for part in module.modules()]
    if getattr(vars(vit).get("config"), "model_type", "") == "vit_mae":
        changes.append((vit.embeddings.config, "mask_ratio", 0.0))
    with ExitStack() as undo, torch.random.fork_rng(devices=[]):
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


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
    family = architecture.family
    ends = ["attn_pool.mlp.fc2"] if getattr(family, "pool", "") == "attention" else []
    ends += [] if isinstance(named.get("fc_norm", nn.Identity()), nn.Identity) else ["fc_norm"]
    last = named[[*ends, "norm"][0]]
    with _traced(module, last, named.get("pooler"), partial(_pooled, family)) as trace:
        # A model of images and texts has this method for the images alone.
        output = getattr(module, "get_image_features", module)(image.clone())
    if isinstance(output, Mapping):
        # A ViT's or DeiT's pooler is a layer that only its pretraining used.
        keys = ["logits", "image_embeds", *(["pooler_output"] * ("pooler.dense" not in named))]
        output = next((output[key] for key in keys if key in output), next(iter(output.values())))
    output = _pooled(family, output[0] if isinstance(output, tuple | list) else output)

    layers = {n: part for n, part in named.items() if LAYER.fullmatch(n) and part in trace.shapes}
    inside = tuple(f"{name}." for name in layers)
    parameters = vit.named_parameters(remove_duplicate=False)
    state: dict[str, Tensor] = {
        name: value
        for name, value in ((architecture.renamed(name), value) for name, value in parameters)
        if (KNOWN.fullmatch(name) or name.startswith(("blocks.", "layers.", "attn_pool.")))
        and not name.startswith((*inside, "head"))
    }
    for name, layer in layers.items():
        state |= _affine(name, layer, *trace.shapes[layer])
    stages, features = trace.stages, trace.stages[0].input if trace.stages else None
    if "dist_token" in state and len(stages) == 2 and "dist" in stages[1].name:
        state |= _head("head_dist", stages[1:], origin)
        stages, features = stages[:1], torch.cat([stage.input for stage in stages], 1)
    state |= _head("head", stages, origin) if stages else {}
    vectors = stages[0].input.shape[1] // architecture.width if stages else 1
    for candidate in _pools(family, vectors):
        original = from_timm_layout(state, replace(architecture, family=candidate), origin)
        if _gives(original, image, features, output):
            return original
    raise S4Error(
        f"{origin}, a {type(module).__name__}, computes something other than a plain ViT or Swin "
        "with a linear head, which s4ext cannot represent: pass the one inside it"
    )


def _pools(family: ViT | Swin, vectors: int) -> Iterator[ViT | Swin]:
    """The family with each pool that might give so many vectors, its own first."""
    if vectors != 2 or isinstance(family, Swin):
        yield family
    if isinstance(family, ViT):
        for options in _POOLS.get(vectors, ()):
            if family.prefix_tokens or "cls" not in options["pool"]:
                yield replace(family, fc_norm=False, pool_channels=None, **options)


def _pooled(family: ViT | Swin, tokens: Tensor) -> Tensor:
    """One vector for an image, as the family would take it from tokens."""
    if tokens.dim() < 3:
        return tokens.clone()
    if isinstance(family, Swin):
        return tokens.flatten(1, -2).mean(1)
    is_first = "cls" in family.pool or tokens.shape[1] == 1
    return tokens[:, 0].clone() if is_first else tokens[:, family.prefix_tokens :].mean(1)


@contextmanager
def _traced(
    module: nn.Module, last: nn.Module, pooler: nn.Module | None, pooled: Callable[[Tensor], Tensor]
) -> Iterator[_Trace]:
    trace = _Trace()
    # For each module that is running: its input, and whether it began after the last layer.
    running: list[tuple[Any, bool]] = [(None, False)]

    def enter(part: nn.Module, arguments: tuple[Any, ...]) -> None:
        given, is_late = next(iter(arguments), None), last in trace.shapes
        # A copy, since a later layer may work in place.
        running.append((given.clone() if is_late and torch.is_tensor(given) else given, is_late))

    def leave(name: str, part: nn.Module, _: Any, output: Any) -> None:
        given, is_late = running.pop()
        if not (isinstance(given, Tensor) and isinstance(output, Tensor)):
            return
        trace.shapes[part] = given.shape, output.shape
        is_outermost = is_late and not running[-1][1]
        if is_outermost and part is not pooler and next(part.parameters(), None) is not None:
            trace.stages.append(_Stage(name, part, pooled(given), pooled(output)))

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if isinstance(part, ClassifierHead):  # It pools, and holds the linear layer.
                continue
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        yield trace


def _affine(name: str, layer: Any, given: torch.Size, result: torch.Size) -> dict[str, Tensor]:
    """A layer's weight and bias. An adapted one shows them in its answers to unit inputs."""
    if type(layer) in (nn.Linear, nn.Conv2d):
        weight, bias = layer.weight, layer.bias
    else:
        is_image = name == "patch_embed.proj"
        patch = given[-1] // result[-1]
        shape = torch.Size((given[1], patch, patch) if is_image else given[-1:])
        units = F.pad(torch.eye(shape.numel()), (0, 0, 1, 0))
        # As tokens of one image, where the layer takes tokens.
        leading = [1] * (len(given) - 1 - len(shape))
        answers = layer(units.view(*leading, -1, *shape)).view(len(units), -1)
        bias = answers[0]
        weight = (answers[1:] - bias).T.reshape(-1, *shape).contiguous()
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})


def _head(name: str, stages: list[_Stage], origin: str) -> dict[str, Tensor]:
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
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _gives(original: Original, image: Tensor, features: Tensor | None, output: Tensor) -> bool:
    """The features count too, since a head that is still zero would hide any difference."""
    size, tensors = image.shape[-1], original.tensors
    size -= size % getattr(original.family, "patch_size", 1)
    ours = original.features(size)(image[..., :size, :size])
    # A head on a distilled DeiT's features reads the mean of its two tokens.
    if features is not None and not _close(ours.view(-1, features.shape[1]).mean(0), features[0]):
        return False
    if "head.weight" in tensors:
        ours = F.linear(ours, tensors["head.weight"].flatten(1), tensors["head.bias"])
    forms = ours, ours.softmax(1), ours.log_softmax(1), ours.sigmoid()
    return any(_close(form, output) for form in forms)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
