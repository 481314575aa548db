import pytest
import torch

import s4ext
from tests.run import tiny

WARM = "explore.warm_start=true"


def supernets(folder):
    return [s4ext.Supernet.load(path) for path in sorted((folder / "supernets").iterdir())]


def epochs(result):
    return [len(each["loss"]) for each in result["training"][:-1]]


@pytest.mark.parametrize(("settings", "later"), [((), 2), (("explore.warm_epochs=1",), 1)])
def test_later_supernets_train_for_half_the_epochs_or_as_told(job, tmp_path, settings, later):
    first, *others = epochs(tiny.run(job, tmp_path, WARM, "train.epochs=3", *settings))
    assert first == 3 and set(others) == {later}


def test_each_supernet_starts_from_the_one_before(job, tmp_path, monkeypatch):
    starts, training = [], s4ext.run.building.training

    def recording(network, *rest):
        starts.append({name: value.clone() for name, value in network.state_dict().items()})
        return training(network, *rest)

    monkeypatch.setattr("s4ext.run.building.training", recording)
    tiny.run(job, tmp_path, WARM)
    trained = supernets(tmp_path)
    assert len(trained) > 1
    for before, start in zip(trained[:-1], starts[1:], strict=False):
        for name in before.state_dict().keys() & start.keys():
            old, new = before.state_dict()[name], start[name]
            overlap = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
            assert torch.equal(old[overlap], new[overlap]), name


def test_an_interrupted_run_ends_as_a_whole_one(job, tmp_path):
    settings = WARM, "explore.warm_epochs=2"
    whole = tiny.run(job, tmp_path / "whole", *settings)
    for step in (3, 9):
        with pytest.raises(KeyboardInterrupt):
            cut = tiny.InterruptAt("Train supernet 2", step)
            tiny.run(job, tmp_path / "cut", *settings, progress=cut)
    assert tiny.untimed(tiny.run(job, tmp_path / "cut", *settings)) == tiny.untimed(whole)


def test_a_cold_run_is_not_resumed_warm(job, copied):
    with pytest.raises(s4ext.S4Error, match="warm_start was false and is now true"):
        tiny.run(job, copied, WARM)


def test_warm_epochs_alone_are_refused(job, tmp_path):
    with pytest.raises(s4ext.S4Error, match="set warm_start"):
        tiny.run(job, tmp_path, "explore.warm_epochs=1")
