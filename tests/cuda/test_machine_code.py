"""What nvcc made of the kernels, for every architecture in the built library."""

import pytest

from tests import emulator
from tests.cuda import machine_code
from tests.cuda.workloads import record_all

if reason := machine_code.why_unreadable():
    pytest.skip(reason, allow_module_level=True)

ON_TENSOR_CORES = ("gemm", "norm_gemm", "fused_mlp", "attention", "int8_gemm")
WRITE_CODES = ("quantise", "int8_gemm")


def product_of(kernel):
    if kernel.startswith("int8"):
        return "IMMA.16832.S8.S8"
    return "HMMA.16816.F32.BF16" if "Bf16" in kernel else "HMMA.16816.F32"


def test_every_architecture_has_the_kernels_that_the_emulator_runs():
    built = set(machine_code.resources())
    architectures = {architecture for architecture, _ in built}
    assert architectures
    assert built == {(a, name) for a in architectures for name in emulator.kernel_names().values()}


def test_no_kernel_spills_or_has_a_stack_frame():
    used = machine_code.resources()
    assert {key: each for key, each in used.items() if each.stack_bytes or each.local_bytes} == {}


def test_products_use_tensor_cores_and_16_byte_accesses():
    counted = machine_code.instructions()
    assert counted.keys() == machine_code.resources().keys()
    for (architecture, kernel), opcodes in counted.items():
        where = f"{kernel} on {architecture}"
        assert any(opcode.startswith("LDG") and ".128" in opcode for opcode in opcodes), where
        stores = {opcode for opcode in opcodes if opcode[:3] == "STG"}
        if kernel.startswith(WRITE_CODES):
            assert stores >= {"STG.E.64", "STG.E"}, where  # eight codes, and a step
            stores -= {"STG.E.64", "STG.E"}
        assert "STG.E.128" in stores or kernel.startswith("quantise"), where
        if kernel.startswith(ON_TENSOR_CORES):
            assert {each for each in opcodes if "MMA." in each[:5]} == {product_of(kernel)}, where
            assert opcodes["LDSM.16.M88.4"], where
            assert any(opcode.startswith("LDGSTS.E.BYPASS.128") for opcode in opcodes), where
            assert stores == {"STG.E.128"}, where


def test_launches_stay_within_the_bounds_that_nvcc_was_given(emulated):
    bounds = machine_code.launch_bounds()
    if not bounds:
        pytest.skip("the library was built without PTX")
    assert [each for each in record_all(emulated) if each.threads > bounds[each.kernel]] == []
