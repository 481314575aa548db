import subprocess
from pathlib import Path

from tests.building import ROOT


def test_division_by_a_product_is_exact_for_every_block_index(tmp_path):
    folders = [ROOT / "tests" / "emulator" / "include", ROOT / "tests" / "emulator", ROOT / "csrc"]
    source, program = Path(__file__).with_name("divisor_check.cpp"), tmp_path / "divisor"
    includes = [f"-I{folder}" for folder in folders]
    subprocess.run(["c++", "-std=c++20", *includes, source, "-o", program], check=True)
    compared, wrong = map(int, subprocess.check_output([program]).split())
    assert (compared, wrong) == (6 * (100_000 + 3 * 14), 0)
