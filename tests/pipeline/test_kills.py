"""Real signals and failing writes, in real processes."""

import random
import resource
import signal
from functools import partial

import pytest

from tests.pipeline import tiny
from tests.pipeline.processes import Process, run_command, signal_at_flush, signal_in_stage
from tests.pipeline.tiny import journal_keys, outcome

# An epoch has 6 steps. The second kill of the first supernet comes after its checkpoint.
MOMENTS = [
    ("load_data", 1),
    ("train_supernets", 3),
    ("train_supernets", 9),
    ("explore", 2),
    ("search", 2),
    ("test", 1),
    ("retrain", 15),
    ("test", 1),
]


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    status, output = Process(run_command(job), folder).wait()
    assert status == 0, output
    return folder


@pytest.mark.parametrize(
    ("number", "expected", "moments"),
    [
        (signal.SIGKILL, -9, MOMENTS),
        (signal.SIGTERM, 143, MOMENTS[2::2]),
        (signal.SIGINT, 130, MOMENTS[2::4]),
    ],
)
def test_a_run_killed_in_every_stage_ends_the_same_and_repeats_no_work(
    job, undisturbed, tmp_path, number, expected, moments
):
    outputs = ""
    for moment in moments:
        kill = partial(signal_in_stage, number, *moment)
        status, output = Process(run_command(job), tmp_path, kill).wait()
        assert status == expected and "Traceback" not in output, (moment, output)
        assert ("the same command resumes" in output) is (number != signal.SIGKILL)
        outputs += output
    status, output = Process(run_command(job), tmp_path).wait()
    outputs += output
    assert status == 0 and "Train supernet 1     resumes after epoch 1" in outputs
    assert "Retrain the winner   resumes after epoch 2" in outputs
    assert outcome(tmp_path) == outcome(undisturbed)
    assert journal_keys(tmp_path / "out") == journal_keys(undisturbed / "out")


def test_a_run_killed_in_the_middle_of_its_writes_ends_the_same(job, undisturbed, tmp_path):
    # Saving a network and recording it takes up to six flushes, so a seventh lets it get on.
    calls, kills, left_halves = random.Random(0), 0, False
    while kills < 100:
        kill = partial(signal_at_flush, signal.SIGKILL, calls.randint(1, 7))
        status, output = Process(run_command(job), tmp_path, kill).wait()
        if status != -signal.SIGKILL:
            break
        kills += 1
        left_halves |= any(tmp_path.rglob(".s4ext.partial.*"))
    assert status == 0 and kills > 10 and left_halves, output
    assert outcome(tmp_path) == outcome(undisturbed)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_leaves_the_last_good_state(job, undisturbed, tmp_path):
    """A limit on the size of files makes a write fail halfway, as a full disk does."""

    def assert_fails(name, size):
        status, output = Process(run_command(job), tmp_path, partial(limit_files, size)).wait()
        assert status == 1 and "Traceback" not in output
        assert name in output.partition("error: cannot write")[2], output

    kill = partial(signal_in_stage, signal.SIGKILL, "explore", 1)
    Process(run_command(job), tmp_path, kill).wait()
    assert_fails("record.json", 1000)

    kill = partial(signal_in_stage, signal.SIGKILL, "test", 1)
    Process(run_command(job), tmp_path, kill).wait()
    journal = tmp_path / "out/journal.jsonl"
    assert_fails("journal.jsonl", journal.stat().st_size + 50)
    assert not journal.read_bytes().endswith(b"\n")

    kill = partial(signal_in_stage, signal.SIGKILL, "retrain", 8)
    Process(run_command(job), tmp_path, kill).wait()
    before = tiny.contents(tmp_path)
    assert_fails("checkpoint.safetensors", tiny.checkpoint(tmp_path / "out").stat().st_size // 2)
    assert tiny.contents(tmp_path) == before

    assert Process(run_command(job), tmp_path).wait()[0] == 0
    assert outcome(tmp_path) == outcome(undisturbed)
