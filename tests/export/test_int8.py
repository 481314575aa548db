"""What an int8 export measures, on which images, and what it refuses."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import s4ext
from s4ext.export import folder, onnx_file
from s4ext.export.comparison import check_usable, warnings_about
from s4ext.export.images import images_for
from s4ext.export.program import Classifier, trace
from s4ext.pipeline.export_data import export_data
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import Saved
from s4ext.seen import Seen
from tests.export.models import pixels
from tests.export.test_folder import contents
from tests.networks import small_supernet

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.usefixtures("one_export")


@cache
def wide_vit():
    family = s4ext.ViT(image_size=8, patch_size=4, num_classes=3, head_dim=32)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return s4ext.Model(family, s4ext.Subnet(192, 1, 6, 2)).eval()


@cache
def converted():
    classifier = Classifier(wide_vit(), resize=False)
    return onnx_file.as_onnx(classifier, trace(classifier)).model_proto


@pytest.fixture
def one_export(monkeypatch):
    from onnxscript import ir

    made = converted()
    monkeypatch.setattr(folder, "trace", lambda classifier: None)
    monkeypatch.setattr(
        onnx_file, "as_onnx", lambda *_: torch.onnx.ONNXProgram(ir.from_proto(made), None)
    )


def dataset(count, seed):
    """The model is right on two thirds of it."""
    images = pixels(count, 3, 8, 8, seed=seed)
    return TensorDataset(images, (wide_vit()(images).argmax(1) + (torch.arange(count) % 3 > 1)) % 3)


def export(path, data, **options):
    return s4ext.export_model(
        wide_vit(), path, "onnx", resize=False, int8=True, data=data, **options
    )


@pytest.fixture
def data():
    return {"train": dataset(60, 1), "val": dataset(9, 2), "test": dataset(45, 3)}


def test_the_figures_are_those_of_the_files(tmp_path, data):
    counts = []
    paths = export(tmp_path, data, on_progress=lambda *own: counts.append(own))
    assert set(tmp_path.iterdir()) == set(paths.values())
    onnx.checker.check_model(paths["int8"], full_check=True)
    figures, (images, labels) = json.loads(paths["comparison"].read_text()), data["test"].tensors
    assert (figures["split"], figures["images"], figures["calibration_images"]) == ("test", 45, 32)
    assert counts[-1] == (45, 45)
    sessions = [onnx_file.open_session(paths[name]) for name in ("onnx", "int8")]
    plain, quantised = (each.run(None, {"images": images.numpy()})[0] for each in sessions)
    assert figures["fp32"]["accuracy"] == pytest.approx(2 / 3)
    assert figures["int8"]["accuracy"] == np.mean(quantised.argmax(1) == labels.numpy())
    assert figures["agreement"] == np.mean(quantised.argmax(1) == plain.argmax(1))
    error = np.sqrt((quantised - plain).var(1).sum() / plain.var(1).sum())
    assert figures["error"] == pytest.approx(error, rel=0.01)
    assert 0 < error < 0.03
    assert figures["int8"]["bytes"] == paths["int8"].stat().st_size < 0.3 * figures["fp32"]["bytes"]
    stored = onnx.load(paths["int8"]).graph.initializer
    matrices = [each for each in stored if len(each.dims) == 2 and min(each.dims) > 16]
    floats = [each.dims for each in matrices if each.data_type == onnx.TensorProto.FLOAT]
    assert (len(matrices), floats) == (5, [[48, 192]]), "only the patch embedding"
    for describe in ("get_inputs", "get_outputs"):
        assert len({str(getattr(each, describe)()[0]) for each in sessions}) == 1


def test_only_training_images_change_the_file(tmp_path, data):
    first, other_test, other_train = (
        export(tmp_path / str(number), data | change)["int8"].read_bytes()
        for number, change in enumerate([{}, {"test": dataset(9, 4)}, {"train": dataset(60, 4)}])
    )
    assert first == other_test != other_train


def test_without_data_nothing_passes_for_measured(tmp_path):
    with pytest.warns(s4ext.S4Warning, match="accuracy was not measured"):
        figures = json.loads(export(tmp_path, None)["comparison"].read_text())
    assert (figures["images"], figures["calibration_images"]) == (0, 0)
    assert figures["int8"]["accuracy"] is figures["agreement"] is figures["split"] is None
    with pytest.warns(s4ext.S4Warning, match=r"also holds model\.int8\.onnx and int8\.json"):
        s4ext.export_model(wide_vit(), tmp_path, "onnx", resize=False, overwrite=True)


def test_a_file_that_is_far_off_is_not_written(tmp_path, data, monkeypatch):
    from s4ext.export import int8

    def coarse(weight, in_pairs):
        levels, scales = rounded(weight, in_pairs)
        return levels // 64 * 64, scales

    export(tmp_path, data)
    before, rounded = contents(tmp_path), int8.rounded
    with pytest.raises(s4ext.S4Error, match="exists"):
        export(tmp_path, data)
    monkeypatch.setattr(int8, "rounded", coarse)
    for given in (data, None):
        with pytest.raises(s4ext.S4Error, match=r"int8 (lowers|moves).*Nothing was written"):
            export(tmp_path, given, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("accuracy", "standard_error", "error", "images", "verdict"),
    [
        (0.795, 0.001, 0.1, 100, "fine"),
        (0.8, 0.005, 0.3, 1000, "fine"),
        (0.7, 0.06, 0.1, 100, "fine"),
        (0.78, 0.005, 0.1, 1000, "warned"),
        (0.8, 0.005, 0.3, 100, "warned"),
        (0.7, 0.01, 0.1, 1000, "refused"),
        (0.8, 0.01, 0.6, 1000, "refused"),
        (0.8, 0.01, float("nan"), 100, "refused"),
    ],
)
def test_harm_is_told_from_chance(accuracy, standard_error, error, images, verdict):
    figures = {"fp32": {"accuracy": 0.8}, "int8": {"accuracy": accuracy}, "images": images}
    figures |= {"standard_error": standard_error, "error": error}
    if verdict == "refused":
        with pytest.raises(s4ext.S4Error):
            check_usable(figures)
    else:
        check_usable(figures)
        assert any(warnings_about(figures)) == (verdict == "warned")


def test_data_that_does_not_fit_is_refused(tmp_path, data):
    images = pixels(40, 3, 8, 8)
    for given, message in [
        (s4ext.load_data(data, channels=1), "takes 3 channels, not 1"),
        (s4ext.load_data({"test": TensorDataset(images, torch.arange(40) % 2)}), "has 3 classes"),
        (s4ext.load_data({"train": TensorDataset(images[:3], torch.arange(3))}), "no labelled"),
    ]:
        with pytest.raises(s4ext.S4Error, match=message):
            export(tmp_path, given)
    with pytest.raises(s4ext.S4Error, match="int8=True"):
        s4ext.export_model(wide_vit(), tmp_path, data=data)
    assert not contents(tmp_path)


def test_a_few_images_are_drawn_from_all_classes():
    by_class = TensorDataset(pixels(90, 3, 8, 8), torch.arange(90) // 30)
    calibrating, scored = images_for(wide_vit(), {"val": by_class}, 20, resize=True)
    assert (calibrating.real, scored.real, scored.split) == (0, 20, "val")
    assert set(scored.source.labels.tolist()) == {0, 1, 2}


def test_a_folders_scored_images_neither_trained_nor_calibrate(tmp_path):
    supernet = small_supernet()
    model, path = supernet.extract(supernet.space.largest), tmp_path / "photos.npz"
    labels = np.arange(100) % model.family.num_classes
    np.savez(path, images=pixels(100, 12, 12, 3).numpy(), labels=labels)
    saved = Saved(supernet, {"data": str(path)}, "")

    with pytest.warns(s4ext.S4Warning, match="no record"):
        found = export_data(model, saved, None, True, Progress())
    assert (len(found.train), len(found.test)) == (20, 80)
    every = np.union1d(found.train.identities, found.test.identities)
    assert len(every) == 100
    supernet.record_training(Seen(train=every[30:], val=every[:10]), None)
    found = export_data(model, saved, None, False, Progress())
    assert (set(found.test.identities), found.class_names) == (set(every[10:30]), ())
    assert not set(found.train.identities) & set(every[10:30])
    supernet.record_training(Seen(train=every), None)
    with pytest.raises(s4ext.S4Error, match="trained or chosen on all"):
        export_data(model, saved, None, True, Progress())
    path.unlink()
    with pytest.warns(s4ext.S4Warning, match="no longer in"):
        assert export_data(model, saved, None, True, Progress()) is None
