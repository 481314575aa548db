"""Learning rates that follow each layer's scale.

Adam moves every weight by about the rate, whatever its size. Pretrained layers differ in size a
hundredfold, above all with layer scale folded in, so one rate wrecks some before others learn.
"""

from __future__ import annotations

from torch import Tensor, nn

# Weights of this root mean square, as in Google's ViTs, get the whole rate.
_FULL_SCALE = 0.1
# So that a layer of zeros still learns.
_LEAST_SHARE = 0.01


def rate_shares(network: nn.Module) -> dict[Tensor, float]:
    """Each parameter's share of the rate. A bias goes by its weight. The head may be new."""
    parameters, shares = dict(network.named_parameters()), dict[Tensor, float]()
    for name, parameter in parameters.items():
        weight = parameters.get(name.removesuffix("bias") + "weight", parameter).detach()
        scale = float(weight.float().square().mean().sqrt().nan_to_num())
        share = min(max(scale / _FULL_SCALE, _LEAST_SHARE), 1.0)
        shares[parameter] = 1.0 if name.startswith("head.") else share
    return shares
