"""How many images run at once: as many as the device likes, within the memory limit."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from s4ext.devices import free_gpu_bytes, total_bytes
from s4ext.errors import S4Error
from s4ext.evaluation.plan import LEAVES_AT_ONCE, Plan
from s4ext.ops.pytorch import MAX_GRID_SIDE
from s4ext.steps.step import Step, widest_sides
from s4ext.supernet.network import Network

_MIB = 1 << 20
_HOST = torch.device("cpu")
# The largest activation should stay in the last-level cache from one step to the next.
_ACTIVATION_BYTES_PER_THREAD = 2 * _MIB
# The fused kernels run one block on a multiprocessor, so a GPU needs several waves of them.
_ACTIVATION_BYTES_ON_GPU = 64 * _MIB
_DEFAULT_HOST_BYTES = 4096 * _MIB
# Each CPU thread's own scratch, which the kernels size to its cache.
_SCRATCH_BYTES_PER_THREAD = 2 * _MIB
_FLOAT_BYTES = 4
_PADDED = 9 / 8
# Of the working memory. By default a CPU then keeps about 15 sizes of each MLP of a ViT-B.
_SHARE_FOR_REFITS = 1 / 4


def preferred_batch(steps: Sequence[Step], device: torch.device, dtype: torch.dtype) -> int:
    steps = [*steps, *widest_sides(steps)]
    image_bytes = max(step.output_elements for step in steps if step.params) * dtype.itemsize
    if device.type != "cpu":
        return min(max(_ACTIVATION_BYTES_ON_GPU // image_bytes, 1), MAX_GRID_SIDE)
    return max(_ACTIVATION_BYTES_PER_THREAD // image_bytes, 1) * torch.get_num_threads()


def even_batch(images: int, most: int, device: torch.device) -> int:
    """The batch size up to `most` that leaves no small last batch, and no CPU thread idle."""
    size = math.ceil(images / math.ceil(images / most))
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return min(math.ceil(size / threads) * threads, most)


class Memory:
    """Divides a limit among prepared weights, refitted layers, activations,
    and resident images or features."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        dtype: torch.dtype,
        weight_itemsize: int,
        limit: int | None,
    ) -> None:
        self._network, self._dtype = network, dtype
        self._is_default, self._weight_itemsize = limit is None, weight_itemsize
        weights, largest, self._refitted, solve = network.weight_sizes
        self._fixed = (int(weights * _PADDED) + 2 * largest) * weight_itemsize
        self._fixed += solve * torch.float64.itemsize
        self._on_host = device.type == "cpu"
        if self._on_host:
            self._fixed += _SCRATCH_BYTES_PER_THREAD * torch.get_num_threads()
        if front_end := network.front_end:
            group = front_end.group_size(device)
            self._fixed += group * front_end.scratch_elements * dtype.itemsize
        if limit is not None:
            self._limit = limit
        elif device.type == "cuda":
            self._limit = self._fixed + free_gpu_bytes(device) // 2
        else:
            self._limit = self._fixed + min(_DEFAULT_HOST_BYTES, total_bytes(_HOST) // 4)

    @property
    def for_images(self) -> int:
        """What a data set may take up to stay on the device. The host reads it in place."""
        return 0 if self._on_host or self._network.front_end else self._half_of_the_rest

    @property
    def for_features(self) -> int:
        """What a front end's features of a data set may take up."""
        return self._half_of_the_rest if self._network.front_end else 0

    @property
    def for_refits(self) -> int:
        """The elements of refitted layers to keep. The weights' own bytes hold any one subnet's."""
        return self._refitted + int(self._spare_for_refits / _PADDED) // self._weight_itemsize

    @property
    def _spare_for_refits(self) -> int:
        working = max(self._limit - self._fixed - self.for_images - self.for_features, 0)
        return int(working * _SHARE_FOR_REFITS) if self._refitted else 0

    @property
    def _half_of_the_rest(self) -> int:
        return max(self._limit - self._fixed, 0) // 2

    def largest_batch(self, plan: Plan, image_elements: int) -> int:
        family, steps = self._network.family, plan.steps
        input_elements = max(image_elements, family.in_chans * family.image_size**2)
        activations = plan.slots * max(step.output_elements for step in steps)
        activations += sum(side.output_elements for side in plan.sides)
        if front_end := self._network.front_end:
            # As they are computed, as they are read back, and the batch before.
            activations += 3 * math.prod(front_end.shape)
        scratch = max(step.scratch_elements for step in [*steps, *plan.sides])
        # Logits are stacked, and a metric makes a few temporaries of their size.
        floats = 3 * input_elements + 4 * min(LEAVES_AT_ONCE, plan.leaf_count) * family.num_classes
        per_image = (activations + scratch) * self._dtype.itemsize + floats * _FLOAT_BYTES
        fixed = self._fixed + self.for_images + self.for_features + self._spare_for_refits
        if fixed + per_image > self._limit:
            # Half of what the weights leave goes to the data, where any is kept.
            keeps_data = self._network.front_end or not self._on_host
            working = math.ceil(per_image / (1 - _SHARE_FOR_REFITS * bool(self._refitted)))
            source = "" if self._on_host else " (half of the GPU's free memory)"
            by_default = f" by default{source}" if self._is_default else ""
            raise S4Error(
                f"memory_limit is {self._limit:,} bytes{by_default}, but the weights and one image "
                f"need {self._fixed + working * (2 if keeps_data else 1):,}"
            )
        return (self._limit - fixed) // per_image
