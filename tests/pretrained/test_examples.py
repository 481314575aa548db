import runpy
import sys

import numpy as np
import pytest
from PIL import Image

import s4ext
from tests.building import ROOT
from tests.pretrained.checkpoints import write

pytestmark = pytest.mark.filterwarnings("ignore:.*no labelled test split")

COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, noise in enumerate(rng.integers(56, size=(30, 16, 16, 3))):
            image = Image.fromarray((noise + colour).astype(np.uint8))
            image.save(tmp_path / "photos" / name / f"{index}.png")
    return tmp_path / "photos"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(script, *arguments):
        out = tmp_path / "out"
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), f"--out={out}"])
        runpy.run_path(ROOT / "examples" / script, run_name="__main__")
        return capsys.readouterr().out, s4ext.Model.load(out)

    return run


def test_autoformer_finds_the_best_subnet_that_fits(tmp_path, photos, run):
    files = write(tmp_path)
    printed, model = run("autoformer.py", *files, photos, "--params=45k")
    supernet = s4ext.Supernet.from_autoformer(*files)
    fitting = supernet.space.all_subnets(s4ext.Budget(params="45k"))
    assert model.subnet in fitting
    assert len(fitting) < supernet.space.num_subnets
    val = s4ext.load_data(photos, image_size=12).val
    assert f"accuracy: {s4ext.Evaluator(supernet).accuracy(fitting, val).max():.1%}" in printed
