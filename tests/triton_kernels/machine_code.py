"""Compiles the variants with no card. Run as a module, it prints their resources."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch

from s4ext.ops.triton_variants import (
    BY_ELEMENTS,
    BY_PAIRS,
    FOLD,
    LARGE_MMA,
    LARGE_WGMMA,
    SMALL,
    Variant,
)


def variants(architecture, dtype=torch.bfloat16):
    """All that a card can be asked to compile for one type."""
    large = LARGE_WGMMA if architecture == 90 else LARGE_MMA
    products = [(large, 8), (SMALL, 8), (BY_PAIRS, 2), (BY_ELEMENTS, 1)]
    return [
        *(Variant("linear", dtype, dtype, *product) for product in products),
        *(Variant("linear", dtype, torch.float32, *product) for product in products[2:]),
        *(Variant("partial_sums", dtype, dtype, *product) for product in products),
        *(Variant("fold_norm", dtype, dtype, FOLD, vector) for vector in (8, 2, 1)),
    ]


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: list[str]
    layout_changes: list[str]

    def count(self, pattern):
        return sum(bool(re.match(pattern, each)) for each in self.instructions)


def machine_code(variant, architecture):
    from triton import knobs
    from triton.backends.compiler import GPUTarget

    from s4ext.ops.triton_kernels import compile_variant

    compiled = compile_variant(variant, GPUTarget("cuda", architecture, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = _output(knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
        listing = _output(knobs.nvidia.nvdisasm.path, "--print-code", file.name)
    registers, stack, local = re.search(r"REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", usage).groups()
    return MachineCode(
        int(registers),
        int(stack) + int(local),
        compiled.metadata.shared,
        re.findall(r"\*/\s+(?:@\S+ )?([A-Z][^;]*);", listing),
        re.findall(
            r"convert_layout \S+ : tensor<(\w+), (#\w+)> -> tensor<\w+, (#\w+)>",
            compiled.asm["ttgir"],
        ),
    )


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def table():
    yield "| Kernel | Vector | Tile, sm_90 | Registers | KiB | Tile, sm_80 | Registers | KiB |"
    yield "|---" * 8 + "|"
    for hopper, ampere in zip(variants(90), variants(80), strict=True):
        suffix = " to fp32" if hopper.out_dtype == torch.float32 else ""
        cells = [f"`{hopper.kernel}`{suffix}", hopper.vector]
        for variant, architecture in ((hopper, 90), (ampere, 80)):
            code, tile = machine_code(variant, architecture), "x".join(map(str, variant.tile[:3]))
            cells += [tile, code.registers, f"{code.shared_bytes / 1024:.1f}"]
        yield "| " + " | ".join(map(str, cells)) + " |"


if __name__ == "__main__":
    print(*table(), sep="\n")
