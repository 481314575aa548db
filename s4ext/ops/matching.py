"""ToMe's bipartite soft matching in PyTorch, with fixed shapes. `csrc/kernels.h` defines it."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_BELOW_ANY_COSINE = -2.0


def halves(tokens: int, prefix: int) -> tuple[range, range]:
    """The places of the patches that may go, the even ones, and of those that may take them in."""
    return range(prefix + prefix % 2, tokens, 2), range(prefix | 1, tokens, 2)


def _widened(x: Tensor) -> Tensor:
    # An idle cast would still be traced, which slows every export.
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _rows(x: Tensor, places: Tensor) -> Tensor:
    """x[image, places[image]]. Copying whole rows is several times faster than `gather`."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    rows = x.flatten(0, 1).index_select(0, (places + starts).flatten())
    return rows.view(*places.shape, x.shape[2])


def _best_partners(keys: Tensor, evens: range, odds: range) -> tuple[Tensor, Tensor]:
    """Each even token's largest cosine with an odd one, and the first odd one to have it."""
    device, unit = keys.device.type, F.normalize(_widened(keys.detach()), dim=-1)
    # In 16 bits, most of the large cosines would tie.
    is_lowered = not keys.is_meta and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_lowered else nullcontext():
        cosines = unit[:, evens.start :: 2] @ unit[:, odds.start :: 2].mT
    best, partners = cosines.max(-1)
    return best.masked_fill(best.isnan(), _BELOW_ANY_COSINE), partners


@dataclass(frozen=True)
class Matching:
    """Which tokens of each image merge into which. All three are [images, places]."""

    kept: Tensor
    """The tokens that remain, in their new order."""
    gone: Tensor
    targets: Tensor
    """For each of `gone`, the place in `kept` of the token that takes it in."""

    @classmethod
    def of(cls, keys: Tensor, prefix: int, count: int) -> Matching:
        """The `count` merges of the most similar `keys`, which are [images, tokens, channels]."""
        images, tokens = keys.shape[:2]
        evens, odds = halves(tokens, prefix)
        best, partners = _best_partners(keys, evens, odds)
        # Ranks are counted, since a sort would leave ties to the runtime.
        index = torch.arange(len(evens), device=keys.device)
        own, other = best[:, :, None], best[:, None]
        ranks = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
        order = (index + len(evens) * (ranks < count)).argsort(dim=-1)
        staying, going = order[:, :-count], order[:, -count:]
        first, last = (
            torch.arange(*span, device=keys.device).expand(images, -1)
            for span in ((0, prefix), (odds.start, tokens, 2))
        )
        kept = torch.cat([first, evens.start + 2 * staying, last], 1)
        targets = partners.gather(1, going) + (prefix + len(evens) - count)
        return cls(kept, evens.start + 2 * going, targets)

    @property
    def places(self) -> Tensor:
        """[images, tokens]: where each token ends up."""
        own = torch.arange(self.kept.shape[1], device=self.kept.device).expand_as(self.kept)
        order = torch.cat([self.kept, self.gone], 1).argsort(dim=1)
        return torch.cat([own, self.targets], 1).gather(1, order)

    def merged(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The means of x's tokens, weighted by their `sizes` or alike, and their new sizes."""
        sizes = _widened(x.new_ones(x.shape[:2]) if sizes is None else sizes)
        added = sizes.gather(1, self.gone)
        totals = sizes.gather(1, self.kept).scatter_add(1, self.targets, added)
        shares = added / totals.gather(1, self.targets)
        # As moves from the token that remains, which leaves all other rows alone.
        kept = _widened(_rows(x, self.kept))
        moves = (_rows(x, self.gone) - _rows(kept, self.targets)) * shares[..., None]
        means = kept.scatter_add(1, self.targets[..., None].expand_as(moves), moves)
        return means.to(x.dtype), totals.to(x.dtype)
