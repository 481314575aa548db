import pytest
import torch

from tests import targets


@pytest.fixture(params=targets.EMULATOR + targets.GPU)
def target(request):
    with targets.open_target(*request.param) as opened:
        yield opened


@pytest.fixture
def emulated():
    """For checks that do not depend on the type."""
    with targets.open_target("emulator", torch.bfloat16) as opened:
        yield opened
