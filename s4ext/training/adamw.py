"""The paper's optimiser: AdamW on whole tensors, along a cosine."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from s4ext.space import Subnet
from s4ext.supernet.network import Network
from s4ext.training.rates import rate_shares
from s4ext.training.recipe import Recipe

_FINAL_LR_SHARE = 0.01


class WholeAdamW:
    """A tensor that a subnet reads any of decays, and follows its momentum, as a whole."""

    def __init__(self, network: Network, recipe: Recipe, total_steps: int) -> None:
        # timm takes seconds to import, which only those who need it should pay.
        from timm.optim import create_optimizer_v2
        from timm.scheduler import CosineLRScheduler

        self._parameters, self._clip_grad = list(network.parameters()), recipe.clip_grad
        self._optimizer = create_optimizer_v2(
            network, "adamw", lr=recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self.state = self._optimizer.state
        if recipe.relative_lr:
            # A resumed training gets the same shares, since it restores its weights only later.
            shares = rate_shares(network)
            self._optimizer.param_groups = [
                group | {"params": [parameter], "lr_scale": shares[parameter]}
                for group in self._optimizer.param_groups
                for parameter in group["params"]
            ]
        warmup_steps = int(recipe.warmup * total_steps)
        self._schedule = CosineLRScheduler(
            self._optimizer,
            t_initial=max(total_steps - warmup_steps, 2),
            lr_min=recipe.lr * _FINAL_LR_SHARE,
            warmup_t=warmup_steps,
            warmup_lr_init=recipe.lr * _FINAL_LR_SHARE,
            warmup_prefix=True,
            t_in_epochs=False,
        )

    def step(self, number: int, subnets: Sequence[Subnet]) -> float:
        """Spends the gradients that `subnets` have left. Returns the rate of step `number`."""
        self._schedule.step_update(number)
        if self._clip_grad:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_grad, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        group = self._optimizer.param_groups[0]
        return float(group["lr"] / group.get("lr_scale", 1))
