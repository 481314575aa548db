"""The `auto` back end: for each call shape, the fastest contender that passed its check."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

import torch

from s4ext.errors import BackendError, S4Warning
from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.census import Use, census
from s4ext.evaluation.contenders import CONTENDERS
from s4ext.evaluation.probe import ProbeError, Verdict
from s4ext.evaluation.verdicts import verdicts, verdicts_path
from s4ext.supernet.network import Network

# Only the native kernels give the same bits in every batch, and run with no Python between steps.
# So another contender must win by more than timing noise: on its shape, and over all of them.
_SHAPE_MARGIN, _TOTAL_MARGIN = 0.05, 0.03


def check_choices(choices: Mapping[str, str] | None) -> None:
    is_mapping = isinstance(choices, Mapping)
    if choices and not (is_mapping and all(choice in CONTENDERS for choice in choices.values())):
        raise BackendError(
            f"choices give each shape one of {', '.join(CONTENDERS)}, as another evaluator's "
            f"`choices` do, not {choices!r:.200}"
        )


class Calibration:
    """The choices so far, on one device and in one type. `given` ones stand if they pass here."""

    def __init__(self, device: torch.device, dtype: torch.dtype, given: Mapping[str, str]) -> None:
        self._device, self._dtype = device, dtype
        self.given = dict(given)
        self.chosen: dict[CallShape, str] = {}
        self.verdicts: dict[CallShape, Verdict] = {}
        self._images: dict[int, int] = {}
        self._warned: set[object] = set()
        self._can_probe = True

    def cover(self, network: Network, widths: Iterable[int], images: int, share: bool) -> None:
        """Choose for all subnets of these widths, in batches of up to so many images."""
        widths = sorted(width for width in widths if self._images.get(width, 0) < images)
        if not widths:
            return
        uses = census(network, widths, self._dtype, share)
        found = self._verdicts({shape: images * use.batch_per_image for shape, use in uses.items()})
        choices = dict.fromkeys(uses, "torch") | _fastest(found, uses)
        for shape, verdict in found.items():
            # Another width may have met this shape, and its scores must stay as they were.
            if self.verdicts.get(shape) == verdict:
                choices[shape] = self.chosen[shape]
            if self.given.get(str(shape)) in verdict.seconds:
                choices[shape] = self.given[str(shape)]
        self.chosen |= choices
        self.verdicts |= found
        self._images |= dict.fromkeys(widths, images)
        self._warn_of_faults(found)

    def _verdicts(self, batches: Mapping[CallShape, int]) -> dict[CallShape, Verdict]:
        found: dict[CallShape, Verdict] = {}
        try:
            found.update(verdicts(batches, self._device, self._dtype) if self._can_probe else ())
        except (ProbeError, OSError) as error:
            self._can_probe = False
            _warn(f"the kernels could not be checked on {self._device} ({error}): using PyTorch")
        return found

    def _warn_of_faults(self, found: Mapping[CallShape, Verdict]) -> None:
        faults = {
            (contender, shape.operator): fault
            for shape, verdict in found.items()
            for contender, fault in verdict.faults.items()
            if self.given.get(str(shape), contender) == contender
            and (contender, shape.operator) not in self._warned
        }
        if faults:
            self._warned.update(faults)
            names = " and ".join(" ".join(pair) for pair in faults)
            _warn(
                f"the {names} kernels failed their check on {self._device} "
                f"({next(iter(faults.values()))}), so others take their place. Delete "
                f"{verdicts_path(self._device, self._dtype)} to check them again"
            )


def _warn(message: str) -> None:
    warnings.warn(message, S4Warning, stacklevel=2)


def _fastest(
    found: Mapping[CallShape, Verdict], uses: Mapping[CallShape, Use]
) -> dict[CallShape, str]:
    def best(seconds: Mapping[str, float]) -> str:
        return min(
            seconds, key=lambda name: seconds[name] * (1 - _SHAPE_MARGIN * (name == "native"))
        )

    def total(choices: Mapping[CallShape, str]) -> float:
        return sum(uses[shape].calls * found[shape].seconds[choices[shape]] for shape in found)

    mixed = {shape: best(verdict.seconds) for shape, verdict in found.items()}
    if any("native" not in verdict.seconds for verdict in found.values()):
        return mixed
    native = dict.fromkeys(found, "native")
    return mixed if total(mixed) < (1 - _TOTAL_MARGIN) * total(native) else native
