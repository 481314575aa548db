from itertools import count

import pytest
import torch

import s4ext
from s4ext.steps.refit import Writer
from tests.families.backbones import tiny_backbone
from tests.pipeline import tiny
from tests.pipeline.processes import run_command, run_ranks
from tests.pipeline.test_starts import pretrained

WARM = "explore.warm_start=true"


def supernets(folder):
    return [s4ext.Supernet.load(path) for path in sorted((folder / "supernets").iterdir())]


def epochs(result):
    return [len(each["loss"]) for each in result["training"][:-1]]


@pytest.mark.parametrize(("settings", "later"), [((), 2), (("explore.warm_epochs=1",), 1)])
def test_later_supernets_train_for_half_the_epochs_or_as_told(job, tmp_path, settings, later):
    first, *others = epochs(tiny.run(job, tmp_path, WARM, "train.epochs=3", *settings))
    assert first == 3 and set(others) == {later}


def assert_each_starts_from_the_one_before(trained, starts):
    assert len(trained) > 1
    for before, start in zip(trained[:-1], starts[1:], strict=False):
        for name in before.state_dict().keys() & start.keys():
            old, new = before.state_dict()[name], start[name]
            if before.family.refit and ".mlp.fc2." in name:
                # Where the space has shrunk, this layer is refitted.
                width = start[name.rpartition(".")[0] + ".weight"].shape[1]
                layer = Writer(name.rpartition(".")[0], width)
                old = layer.parameters(before.state_dict().get).get(name, old)
            overlap = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
            assert torch.equal(old[overlap], new[overlap]), name


def save_each_start(replace=setattr):
    training, numbers = s4ext.pipeline.training.training, count()

    def saving(network, *rest):
        torch.save(network.state_dict(), f"start{next(numbers)}")
        return training(network, *rest)

    replace(s4ext.pipeline.training, "training", saving)


def starts_in(folder):
    return [torch.load(path) for path in sorted(folder.glob("start*"))]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_each_supernet_starts_from_the_one_before(job, tmp_path, monkeypatch, is_pretrained):
    settings = []
    if is_pretrained:
        settings = [*pretrained(tiny_backbone(tmp_path)), "explore.method=s3", "train.lr=1e-2"]
        # So brief a training shows no slope, so the space is made to shrink.
        measure = s4ext.search.exploration.s3_gradient
        monkeypatch.setattr(
            "s4ext.search.exploration.s3_gradient",
            lambda space, budget, _, *rest: measure(
                space, budget, lambda subnets: -space.family.count_params(subnets), *rest
            ),
        )
    monkeypatch.chdir(tmp_path)
    save_each_start(monkeypatch.setattr)
    tiny.run(job, tmp_path / "out", *settings, WARM)
    assert_each_starts_from_the_one_before(supernets(tmp_path / "out"), starts_in(tmp_path))


def test_a_supernet_in_an_earlier_releases_order_gives_no_warm_start(job, tmp_path, monkeypatch):
    settings = [*pretrained(tiny_backbone(tmp_path)), WARM]
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr(
            "s4ext.pipeline.training.Builder.supernet",
            lambda self, space: self._setup.pretrained.supernet(space, order=False),
        )
        tiny.run(job, tmp_path / "out", *settings, progress=tiny.InterruptAt("Train supernet 2", 1))
    tiny.run(job, tmp_path / "out", *settings, progress=(heard := tiny.Listener()))
    assert [each.family.refit for each in supernets(tmp_path / "out")] == [False, True]
    assert any("Supernet 2 gets no warm start" in line for line in heard.lines)


def test_a_rank_that_sees_no_files_starts_warm_too(job, tmp_path):
    ends = run_ranks([run_command(job, "--set", WARM)] * 2, tmp_path, save_each_start)
    assert [status for status, _ in ends] == [0, 0], ends
    trained, starts = supernets(tmp_path / "rank0/out"), starts_in(tmp_path / "rank1")
    assert len(starts) == len(trained) + 1
    assert_each_starts_from_the_one_before(trained, starts)


def test_an_interrupted_run_ends_as_a_whole_one(job, tmp_path):
    settings = WARM, "explore.warm_epochs=2"
    whole = tiny.run(job, tmp_path / "whole", *settings)
    for step in (3, 9):
        with pytest.raises(KeyboardInterrupt):
            cut = tiny.InterruptAt("Train supernet 2", step)
            tiny.run(job, tmp_path / "cut", *settings, progress=cut)
    assert tiny.untimed(tiny.run(job, tmp_path / "cut", *settings)) == tiny.untimed(whole)


def test_a_cold_run_that_is_made_warm_keeps_only_its_first_supernet(job, copied):
    tiny.run(job, copied, WARM, progress=(heard := tiny.Listener()))
    assert "Train supernet 2" in heard.trained and "Train supernet 1" not in heard.trained


def test_warm_epochs_alone_are_refused(job, tmp_path):
    with pytest.raises(s4ext.S4Error, match="set warm_start"):
        tiny.run(job, tmp_path, "explore.warm_epochs=1")
