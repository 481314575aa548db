"""The `auto` back end: for each call shape, the fastest contender that passed its check."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Iterable, Mapping

import torch

from s4ext.errors import BackendError, S4Warning
from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.census import Use, census, shapes_called, width_of
from s4ext.evaluation.contenders import CONTENDERS
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.probe import ProbeError, Verdict
from s4ext.evaluation.verdicts import BATCH_SLACK, verdicts, verdicts_path
from s4ext.space import Subnet
from s4ext.supernet import Supernet
from s4ext.supernet.network import Network

# Only the native kernels give the same bits in every batch, and run with no Python between steps.
# So another contender must win by more than timing noise: on its shape, and over all of them.
_SHAPE_MARGIN, _TOTAL_MARGIN = 0.05, 0.03
# The least that Python takes to run a step on Triton or PyTorch.
_PYTHON_SECONDS = 100e-6
# A child takes seconds to start, so one probes all of a space that has no more widths than this.
_WIDTHS_AT_ONCE = 4
# With more values of a dimension, as in a pretrained model's whole range, most shapes never run.
_VALUES_AT_ONCE = 12


def check_choices(choices: Mapping[str, str] | None) -> None:
    is_mapping = isinstance(choices, Mapping)
    if choices and not (is_mapping and all(choice in CONTENDERS for choice in choices.values())):
        raise BackendError(
            f"choices give each shape one of {', '.join(CONTENDERS)}, as another evaluator's "
            f"`choices` do, not {choices!r:.200}"
        )


class Calibration:
    """The choices so far, on one device and in one type. `given` ones stand if they pass here."""

    int8 = False

    def __init__(self, device: torch.device, dtype: torch.dtype, given: Mapping[str, str]) -> None:
        self._device, self._dtype = device, dtype
        self.given = dict(given)
        self.chosen: dict[CallShape, str] = {}
        self.unchecked: set[CallShape] = set()
        """PyTorch runs these for now, which is no choice for another evaluator to repeat."""
        self._verdicts: dict[CallShape, Verdict] = {}
        self._uses: dict[CallShape, Use] = {}
        self._asked: dict[Hashable, int] = {}
        """The images for which each shape, and each step, has been covered."""
        self._checked: dict[Hashable, int] = {}
        self._warned: set[object] = set()
        self._can_probe = True

    def cover(self, network: Network, table: StepTable, images: int, share: bool) -> int:
        """Choose for all that these subnets can call, for batches of about so many images.

        Returns the largest batch on which their kernels have been checked.
        """

        def is_new(key: Hashable) -> bool:
            return BATCH_SLACK * self._asked.get(key, 0) < images

        if new := {step: subnet for step, subnet in table.first_uses.items() if is_new(step)}:
            alone = [[subnet] for subnet in dict.fromkeys(new.values())]
            needed = shapes_called(network, alone, self._dtype, share, self.int8)
            if any(map(is_new, needed)):
                widths = _widths_to_come(network, table.first_uses.values())
                uses = needed | census(network, widths, self._dtype, share, self.int8)
                self._choose(uses, images)
                self._asked |= dict.fromkeys(uses, max(self._largest_checked(uses), images))
            checked = self._largest_checked(needed)
            self._asked |= dict.fromkeys(new, max(checked, images))
            self._checked |= dict.fromkeys(new, checked)
        return min(self._checked[step] for step in table.first_uses)

    def _largest_checked(self, uses: Mapping[CallShape, Use]) -> int:
        checked = uses.keys() - self.unchecked
        batches = (self._verdicts[shape].batch // uses[shape].batch_per_image for shape in checked)
        return max(min(batches, default=sys.maxsize), 1)

    def is_host_bound(self, images: int) -> bool:
        """Whether the native kernels would end such a batch before Python could launch others."""
        if self.unchecked or any("native" not in each.seconds for each in self._verdicts.values()):
            return False
        seconds = 0.0
        for shape, use in self._uses.items():
            verdict, batch = self._verdicts[shape], images * use.batch_per_image
            seconds += use.calls * verdict.seconds["native"] * batch / verdict.batch
        return seconds < _PYTHON_SECONDS * sum(use.calls for use in self._uses.values())

    def _choose(self, uses: Mapping[CallShape, Use], images: int) -> None:
        found = self._judged({shape: images * use.batch_per_image for shape, use in uses.items()})
        for shape, choice in _fastest(found, uses).items():
            if self.given.get(str(shape)) in found[shape].seconds:
                self.chosen[shape] = self.given[str(shape)]
            # Another width may have met this shape, and its scores must stay as they were.
            elif self._verdicts.get(shape) != found[shape]:
                self.chosen[shape] = choice
        self.unchecked |= uses.keys() - found.keys()
        self._verdicts |= found
        self._uses |= uses
        self._warn_of_faults(found)

    def _judged(self, batches: Mapping[CallShape, int]) -> dict[CallShape, Verdict]:
        found: dict[CallShape, Verdict] = {}
        try:
            found.update(verdicts(batches, self._device, self._dtype, self._can_probe))
        except (ProbeError, OSError) as error:
            self._can_probe = False
            _warn(
                f"a second process could not check the kernels on {self._device} ({error}), so "
                'PyTorch scores. The back end "native" runs them unchecked'
            )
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


class Int8Check(Calibration):
    """No other contender has int8, so the native kernels run every shape, once they have passed."""

    int8 = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, {})

    def _judged(self, batches: Mapping[CallShape, int]) -> dict[CallShape, Verdict]:
        try:
            found = dict(verdicts(batches, self._device, self._dtype, may_probe=True))
        except (ProbeError, OSError) as error:
            raise BackendError(
                f"a second process could not check the int8 kernels on {self._device} ({error}). "
                'Choose a float dtype, or the back end "native", which runs them unchecked'
            ) from None
        for shape, verdict in found.items():
            if fault := verdict.faults.get("native"):
                raise BackendError(
                    f"the native kernels failed their check on {self._device} for {shape} "
                    f"({fault}), and no others compute in int8. Choose a float dtype, or delete "
                    f"{verdicts_path(self._device, self._dtype)} to check them again"
                )
        return {
            shape: Verdict(own.batch, {"native": own.seconds["native"]}, {})
            for shape, own in found.items()
        }


def _widths_to_come(network: Network, subnets: Iterable[Subnet]) -> Iterable[Subnet]:
    """A subnet of each width whose shapes are all worth probing along with these subnets' own."""
    if isinstance(network, Supernet):
        declared, values = network.family.declared, network.space.values
        if any(len(values[k]) > _VALUES_AT_ONCE for k in values if declared[k].scope != "network"):
            return ()
    every, own = (
        {width_of(network, subnet): subnet for subnet in each}.values()
        for each in (network.covering_subnets, dict.fromkeys(subnets))
    )
    return every if len(every) <= _WIDTHS_AT_ONCE else own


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
