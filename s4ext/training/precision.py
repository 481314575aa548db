"""Whether to train in bf16. The rule reads no clock, so that a seed always gives one result."""

from __future__ import annotations

import torch

from s4ext.ops.training import HAS_AMX

# Below these widths bf16 saves a CPU next to nothing: on the training kernels, and on PyTorch.
_MIN_BF16_WIDTH, _MIN_AMX_WIDTH = 48, 128


def trains_in_bf16(precision: str, device: torch.device, width: int) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return has_bf16 and width >= (_MIN_AMX_WIDTH if HAS_AMX else _MIN_BF16_WIDTH)
