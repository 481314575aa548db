import pytest

from s4ext.seeding import seeded


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield
