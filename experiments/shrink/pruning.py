"""Torch-Pruning with Taylor importance, given s4ext's heads and crops, and then distilled.

Its settings, and then its optimiser and rate, are chosen on the validation images after short
trials. Their time is not counted against it.
"""

from __future__ import annotations

import copy
import itertools
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
import torch_pruning as tp  # type: ignore[import-untyped]
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import s4ext
from s4ext.refitting import Views
from s4ext.shrinking import heads
from s4ext.training.rates import rate_shares

_BATCH, _TAYLOR_IMAGES, _BISECTIONS = 32, 512, 7
_TRIAL_SHARE, _WARM_UP = 0.05, 0.1


@dataclass(frozen=True)
class Setting:
    isomorphic: bool
    """Otherwise every layer loses the same share."""
    width: bool
    head_dims: bool
    """Whole heads are always pruned."""


# The other mixes of these lost on validation, at half of DINOv2-small.
SETTINGS = [Setting(True, False, False), Setting(True, True, True), Setting(False, True, True)]
# Each layer's rate follows its scale. One rate for all wrecks those with layer scale folded in.
RECIPES = [("adamw", 5e-4), ("adamw", 1.5e-3), ("muon", 1.5e-3)]


class _Prunable(Attention):
    """timm's assumes that the heads together are as wide as the stream."""

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        qkv = self.qkv(x)
        if self.num_heads:
            q, k, v = (
                qkv.reshape(*x.shape[:2], 3, self.num_heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
            )
            mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
            qkv = mixed.transpose(1, 2).reshape(*x.shape[:2], -1)
        return self.proj(qkv)


def as_timm(original: s4ext.Model) -> VisionTransformer:
    """For a plain ViT. Layer scale is already folded into its weights."""
    family: Any = original.family
    sizes, tensors = original.subnet.to_dict(), original.state_dict()
    count, width = sizes["num_heads"][0], sizes["embed_dim"]
    model = VisionTransformer(
        family.image_size,
        family.patch_size,
        num_classes=family.num_classes,
        embed_dim=width,
        depth=sizes["depth"],
        num_heads=count,
        mlp_ratio=sizes["mlp_channels"][0] / width,
        norm_layer=lambda size, **_: nn.LayerNorm(size, family.norm_eps or 1e-6),
    )
    for name in [name for name in tensors if ".qkv." in name]:
        tensors[name] = tensors[name].unflatten(0, (count, 3, -1)).transpose(0, 1).flatten(0, 2)
    model.load_state_dict(tensors)
    for block in model.blocks:
        block.attn.__class__ = _Prunable
    return model.eval()


def _size(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


class Contest:
    def __init__(
        self, original: s4ext.Model, data: s4ext.Data, is_new: bool, in_bf16: bool, seed: int
    ) -> None:
        self._original, self._data, self._is_new, self._seed = original, data, is_new, seed
        self._fast = torch.autocast("cpu", torch.bfloat16, in_bf16, cache_enabled=False)
        self._teacher = teacher = as_timm(original)
        features = self._features(teacher, data.train)
        if is_new:
            heads.fit_to_labels(teacher.head, features, data.train.labels)
        self._aims = {"train": teacher.head(features).detach()}
        self._aims |= {k: self._logits(teacher, getattr(data, k)) for k in ("val", "test")}
        order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(seed))
        for part in order[:_TAYLOR_IMAGES].split(_BATCH):
            images, labels = data.train.read(part)
            with self._fast:
                loss = F.cross_entropy(teacher(original.preprocessing(images)), labels)
            loss.backward()
        self._tutor = copy.deepcopy(teacher).to(torch.bfloat16 if in_bf16 else torch.float32)

    def best(self, params: int, seconds: float) -> dict[str, Any]:
        """The "params" and "test" figures of the final model, and the "trials" that chose it."""
        fitting = {each: model for each in SETTINGS if (model := self._within(each, params))}
        harms: dict[tuple[Setting, tuple[str, float]], float] = {}

        def best_of(
            *trials: tuple[Setting, tuple[str, float]],
        ) -> tuple[Setting, tuple[str, float]]:
            for setting, recipe in trials:
                model = self._tuned(fitting[setting], *recipe, _TRIAL_SHARE * seconds)
                harms[setting, recipe] = harm = self._harm(model)
                print(f"{setting}, {recipe}: {harm:.3f}", file=sys.stderr)
            return min(harms, key=harms.__getitem__)

        setting, _ = best_of(*((each, RECIPES[0]) for each in fitting))
        setting, recipe = best_of(*((setting, each) for each in RECIPES[1:]))
        start = fitting[setting]
        model = min(start, self._tuned(start, *recipe, seconds), key=self._harm)
        logits, test = self._logits(model, self._data.test), self._data.test
        accuracy = float((logits.argmax(1) == test.labels).double().mean())
        return {
            "params": _size(model),
            "test": {"accuracy": accuracy, "divergence": float(_kl(logits, self._aims["test"]))},
            "trials": [asdict(k) | {"recipe": r, "harm": harm} for (k, r), harm in harms.items()],
        }

    def _within(self, setting: Setting, params: int) -> VisionTransformer | None:
        """At the least ratio that fits, with a head in closed form."""
        low, high, found = 0.0, 1.0, None
        for _ in range(_BISECTIONS):
            model = self._pruned(setting, ratio := (low + high) / 2)
            low, high, found = (
                (low, ratio, model) if _size(model) <= params else (ratio, high, found)
            )
        return found and self._with_head(found)

    def _pruned(self, setting: Setting, ratio: float) -> VisionTransformer:
        model, side = copy.deepcopy(self._teacher), self._original.family.image_size
        for own, theirs in zip(model.parameters(), self._teacher.parameters(), strict=True):
            own.grad = copy.deepcopy(theirs.grad)
        layers: list[Any] = [block.attn for block in model.blocks]
        pruner = tp.pruner.BasePruner(
            model,
            torch.zeros(1, 3, side, side),
            tp.importance.GroupTaylorImportance(),
            global_pruning=setting.isomorphic,
            isomorphic=setting.isomorphic,
            pruning_ratio=ratio,
            head_pruning_ratio=ratio / 2 if setting.head_dims else ratio,
            ignored_layers=[model.head, *([] if setting.width else [model.patch_embed.proj])],
            num_heads={layer.qkv: layer.num_heads for layer in layers},
            prune_num_heads=True,
            prune_head_dims=setting.head_dims,
            round_to=2 if setting.head_dims else 8,
            unwrapped_parameters=[(model.cls_token, 2), (model.pos_embed, 2)],
        )
        # Where all of a branch is to go, it leaves all of it. Dropping the branch serves it better.
        refused, check = set(), pruner.DG.check_pruning_group

        def noting_refusals(group: Any) -> bool:
            if not (is_allowed := bool(check(group))):
                refused.add(group[0].dep.target.module)
            return is_allowed

        pruner.DG.check_pruning_group = noting_refusals
        pruner.step()
        for block in cast(Any, model.blocks):
            attention, mlp = block.attn, block.mlp
            for reader, writer in ((attention.qkv, attention.proj), (mlp.fc1, mlp.fc2)):
                if reader in refused or (writer is attention.proj and not pruner.num_heads[reader]):
                    tp.prune_linear_out_channels(reader, list(range(reader.out_features)))
                    tp.prune_linear_in_channels(writer, list(range(writer.in_features)))
        for layer in layers:
            layer.num_heads = pruner.num_heads[layer.qkv]
        model.zero_grad()
        return model

    def _tuned(self, start: VisionTransformer, name: str, rate: float, seconds: float) -> Any:
        """Distils the original's last tokens, and fits the head again."""
        model, train = copy.deepcopy(start), self._data.train
        batches = (
            views.read(places)
            for epoch in itertools.count()
            for views in [Views(train, self._original, 3 * len(train), self._seed + epoch)]
            for places in torch.arange(2 * len(train), 3 * len(train)).split(_BATCH)
        )
        # Pruning keeps some of the stream's channels, which are known by the last norm's values.
        ours, theirs = (
            torch.stack([*each.norm.parameters()], 1) for each in (model, self._teacher)
        )
        kept = (ours[:, None] - theirs).abs().sum(-1).argmin(1)
        matrices = {
            p for p in model.blocks.parameters() if name == "muon" and p.dim() == 2 and p.numel()
        }
        groups: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
        for parameter, share in rate_shares(model).items():
            groups[parameter in matrices].append({"params": [parameter], "share": share})
        optimisers: list[Any] = [torch.optim.AdamW(groups[False], weight_decay=0, fused=True)]
        if matrices:
            rule = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}
            optimisers.append(torch.optim.Muon(groups[True], **rule))  # type: ignore[arg-type]
        began = time.perf_counter()
        while (done := (time.perf_counter() - began) / seconds) < 1:
            self._loss(model, kept, next(batches)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = rate * group["share"] * min(done / _WARM_UP, 1 - done)
                optimiser.step()
                optimiser.zero_grad()
        return self._with_head(model)

    def _loss(self, model: VisionTransformer, kept: Tensor, x: Tensor) -> Tensor:
        with self._fast:
            with torch.no_grad():
                theirs = self._tutor.forward_features(x)[..., kept]
            # On a CPU, the fused attention's backward pass is several times slower in 16 bits.
            with sdpa_kernel(SDPBackend.MATH):
                ours = model.forward_features(x)
        errors = (ours.float() - theirs.float()).square().mean((0, 2)) / theirs.float().var()
        return errors[0] + errors.mean()

    def _with_head(self, model: VisionTransformer) -> VisionTransformer:
        other, features = copy.deepcopy(model), self._features(model, self._data.train)
        if self._is_new:
            heads.fit_to_labels(other.head, features, self._data.train.labels)
        else:
            heads.fit_to_outputs(other.head, features, self._aims["train"])
        return min(model, other, key=self._harm)

    def _harm(self, model: VisionTransformer) -> float:
        logits, labels = self._logits(model, self._data.val), self._data.val.labels
        return float(
            F.cross_entropy(logits, labels) if self._is_new else _kl(logits, self._aims["val"])
        )

    @torch.no_grad()
    def _features(self, model: VisionTransformer, images: Any) -> Tensor:
        parts = (images.read(part)[0] for part in torch.arange(len(images)).split(_BATCH))
        inputs = (self._original.preprocessing(part) for part in parts)
        with self._fast:
            return torch.cat([model.forward_features(x)[:, 0].float().clone() for x in inputs])

    def _logits(self, model: VisionTransformer, images: Any) -> Tensor:
        return model.head(self._features(model, images)).detach()


def _kl(logits: Tensor, aim: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), aim.softmax(1), reduction="batchmean")
