import shutil

import pytest

from tests.pipeline import tiny


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return tiny.write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def finished(job):
    """A finished run's folder, to read only, and its result."""
    return job / "out", tiny.run(job, job / "out")


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")
