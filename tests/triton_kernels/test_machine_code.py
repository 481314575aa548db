import pytest
import torch

from s4ext.ops.triton_variants import LARGE_MMA, LARGE_WGMMA
from tests.triton_kernels.conftest import needs_compiler
from tests.triton_kernels.machine_code import machine_code, variants

pytestmark = needs_compiler

KIB = 1024
LARGE = (LARGE_WGMMA, LARGE_MMA)
# fp16 differs in its conversions alone, so only the variants that are short of registers repeat.
BUILDS = [
    pytest.param(
        variant,
        architecture,
        id=f"sm_{architecture}-{variant.kernel}-{variant.tile.rows}-{variant.vector}-{variant.out_dtype}",
    )
    for architecture in (80, 90)
    for dtype in (torch.bfloat16, torch.float16)
    for variant in variants(architecture, dtype)
    if dtype == torch.bfloat16 or variant.tile in LARGE
]


@pytest.mark.parametrize(("variant", "architecture"), BUILDS)
def test_variant_compiles_to_what_the_card_runs_fastest(variant, architecture):
    code, tile = machine_code(variant, architecture), variant.tile
    assert code.spilled_bytes == 0
    assert code.shared_bytes <= 99 * KIB
    # Two programs share a multiprocessor, and the system takes 1 KiB for each.
    assert 2 * (code.shared_bytes + KIB) <= {80: 164, 90: 228}[architecture] * KIB
    assert 2 * code.registers * 32 * tile.warps <= 64 * KIB
    if variant.vector == 8:
        assert code.count(r"STG\.E\.128")
    if variant.kernel == "fold_norm":
        assert variant.vector < 8 or code.count(r"LDG\.E\.128")
        return

    loops = 2 if variant.kernel == "partial_sums" else 1
    if architecture == 90:
        assert code.count(r"HGMMA\.64x\d+x16\.F32") and not code.count("HMMA")
        # ptxas would end a group after each wgmma, had it been forced to run them in turn.
        assert code.count("HGMMA.*gsb0") == loops
    else:
        assert code.count(r"HMMA\.16816\.F32")
    if variant.vector == 1:
        return
    copies = code.count(r"LDGSTS\.E\.BYPASS\.128" if variant.vector == 8 else "LDGSTS")
    per_stage = (tile.rows + tile.columns) * tile.depth // (variant.vector * 32 * tile.warps)
    assert copies == loops * tile.stages * per_stage
    assert code.count(r"DEPBAR\.LE SB0, 0x[1-9]") >= loops, "no copy stays in flight"
    if architecture == 90:
        assert code.count(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1") == loops, "no wgmma stays in flight"
    if tile in LARGE:
        moved = [kind for kind, *layouts in code.layout_changes if "#blocked" in "".join(layouts)]
        assert "128x128xf32" not in moved, "the sums pass through shared memory unrounded"
