"""What an export writes, refuses and leaves alone."""

import errno
import json
import resource
import sys
import zipfile
from dataclasses import replace

import pytest
import torch

import s4ext
from s4ext import export_model
from tests.building import ROOT
from tests.export.models import CLASS_NAMES, pixels, tiny_vit
from tests.networks import small_supernet

onnxruntime = pytest.importorskip("onnxruntime")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export_model(tiny_vit(), tmp_path_factory.mktemp("export") / "neu" / "größe 1")


def test_the_folder_holds_each_format_and_a_config(exported):
    folder, model = exported["config"].parent, tiny_vit()
    assert list(exported) == ["config", "safetensors", "pt2", "onnx"]
    assert set(folder.parent.parent.rglob("*")) == {folder.parent, folder, *exported.values()}
    assert len({path.stat().st_mode for path in exported.values()}) == 1
    config = json.loads(exported["config"].read_text())
    assert config["format"] == 2
    assert config["input"] == {"dtype": "uint8", "shape": ["batch", 3, "height", "width"]}
    assert config["params"] == sum(parameter.numel() for parameter in model.parameters())
    assert s4ext.Subnet.from_dict(config["subnet"]) == model.subnet
    assert s4ext.Preprocessing(**config["preprocessing"]) == model.preprocessing
    loaded, images = s4ext.load_model(folder), pixels(2, 3, 9, 11)
    assert loaded.class_names == CLASS_NAMES
    assert torch.equal(loaded(images), model(images))


def test_the_onnx_file_is_valid_and_names_its_axes(exported):
    import onnx

    onnx.checker.check_model(exported["onnx"], full_check=True)
    session = onnxruntime.InferenceSession(exported["onnx"])
    assert [each.shape for each in session.get_inputs()] == [["batch", 3, "height", "width"]]
    assert [each.shape for each in session.get_outputs()] == [["batch", 3]]


def test_onnx_runtime_fuses_the_gelu(exported, tmp_path):
    import onnx

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(exported["onnx"], options)
    assert any("Gelu" in node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


def test_files_hold_no_pickle_and_no_local_path(exported):
    with zipfile.ZipFile(exported["pt2"]) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    # torch.save writes a zip archive around its pickle.
    assert not any(member.startswith(b"PK\3\4") for member in members)
    for stored in (*members, exported["onnx"].read_bytes()):
        assert bytes(ROOT) not in stored


@pytest.mark.parametrize(
    "images",
    [pixels(1, 3, 8, 8) / 255, pixels(1, 8, 8, 3), pixels(1, 1, 8, 8), pixels(3, 8, 8)],
    ids=["scaled", "channels last", "grey", "no batch"],
)
def test_images_in_another_form_are_refused(exported, images):
    program = torch.export.load(exported["pt2"]).module()
    with pytest.raises((RuntimeError, AssertionError), match=r"dtype|shape|dimension|size"):
        program(images)
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        onnxruntime.InferenceSession(exported["onnx"]).run(None, {"images": images.numpy()})


def test_without_resizing_only_the_models_size_is_taken(tmp_path):
    import onnx

    model, images = tiny_vit(), pixels(5, 3, 8, 8)
    paths = export_model(model, tmp_path, "onnx", resize=False)
    assert "Resize" not in {node.op_type for node in onnx.load(paths["onnx"]).graph.node}
    session = onnxruntime.InferenceSession(paths["onnx"])
    (logits,) = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images))
    assert session.get_inputs()[0].shape == ["batch", 3, 8, 8]
    assert json.loads(paths["config"].read_text())["input"]["shape"] == ["batch", 3, 8, 8]


def test_the_callers_model_and_modes_neither_matter_nor_change(tmp_path):
    model, images = tiny_vit().bfloat16().train(), pixels(2, 3, 8, 8)
    before, random_state = model(images), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        paths = export_model(model, tmp_path, "pt2")
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model(images), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    program = torch.export.load(paths["pt2"]).module()
    torch.testing.assert_close(program(images), model.float()(images))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_is_replaced_only_on_request(tmp_path, name):
    (tmp_path / name).write_text("mine")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(s4ext.S4Error, match=f"{name} exists.*overwrite"):
        export_model(tiny_vit(), tmp_path, "safetensors")
    assert contents(tmp_path) == before
    export_model(tiny_vit(), tmp_path, "safetensors", overwrite=True)
    assert (tmp_path / name).read_bytes() != b"mine"
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch):
    save = s4ext.Model.save

    def save_beside_another_writer(model, folder):
        (tmp_path / "model.safetensors").write_text("theirs")
        save(model, folder)

    monkeypatch.setattr(s4ext.Model, "save", save_beside_another_writer)
    with pytest.raises(s4ext.S4Error, match="exists"):
        export_model(tiny_vit(), tmp_path, "safetensors")
    assert list(contents(tmp_path).values()) == [b"theirs"]


def test_a_format_can_be_added_and_older_files_are_named(tmp_path):
    export_model(tiny_vit(), tmp_path, "safetensors")
    with pytest.warns(s4ext.S4Warning, match=r"also holds model\.safetensors"):
        assert export_model(tiny_vit(), tmp_path, "pt2")["pt2"].is_file()


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failure_leaves_everything_as_it_was(tmp_path, monkeypatch, failure):
    def fail(model, folder):
        (folder / "model.safetensors").write_text("half")
        raise failure

    export_model(tiny_vit(), tmp_path / "old", "safetensors")
    before = contents(tmp_path)
    monkeypatch.setattr(s4ext.Model, "save", fail)
    for folder in ("old", "new/deeper"):
        with pytest.raises(type(failure)):
            export_model(tiny_vit(), tmp_path / folder, resize=False, overwrite=True)
    assert contents(tmp_path) == before


def test_a_write_that_runs_out_of_room_raises_and_leaves_nothing(tmp_path):
    model, limits = tiny_vit(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export_model(model, tmp_path, "pt2", resize=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not contents(tmp_path)


def test_a_file_with_other_logits_is_not_written(tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *arguments: [1.01 * run(*arguments)[0]]
    )
    with pytest.raises(s4ext.S4Error, match=r"model\.onnx would be off by"):
        export_model(tiny_vit(), tmp_path, "onnx", resize=False)
    assert not contents(tmp_path)


def test_onnx_is_an_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(s4ext.S4Error, match="pip install onnx onnxruntime onnxscript"):
        export_model(tiny_vit(), tmp_path, ["pt2", "onnx"])
    with pytest.warns(s4ext.S4Warning, match="ONNX is left out"):
        assert list(export_model(tiny_vit(), tmp_path)) == ["config", "safetensors", "pt2"]


def test_wrong_arguments_are_named(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "taken/model.pt2").mkdir(parents=True)
    before, diverged = contents(tmp_path), tiny_vit()
    diverged.head.bias.data[0] = torch.nan
    for arguments, message in [
        ((small_supernet(), tmp_path), r"supernet\.extract"),
        ((tiny_vit(), tmp_path, "tflite"), "safetensors, pt2, onnx, not .*tflite"),
        ((tiny_vit(), tmp_path, []), "formats"),
        ((tiny_vit(), tmp_path / "file"), "Not a directory"),
        ((tiny_vit(), tmp_path / "file/below"), "Not a directory"),
        ((tiny_vit(), tmp_path / "taken"), "is a folder"),
        ((diverged, tmp_path), "not finite"),
    ]:
        with pytest.raises(s4ext.S4Error, match=message):
            export_model(*arguments, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("resize", [True, False])
def test_an_export_has_the_models_geometry(tmp_path, resize):
    model = tiny_vit()
    model.preprocessing = replace(model.preprocessing, geometry=s4ext.Geometry("center", 0.8))
    files = s4ext.export_model(model, tmp_path, ["pt2", "onnx"] if resize else "pt2", resize=resize)
    config = json.loads(files["config"].read_text())
    assert s4ext.Preprocessing(**config["preprocessing"]) == model.preprocessing
    program = torch.export.load(files["pt2"]).module()
    for size in [(10, 10), (10, 13), (23, 10)]:
        images = pixels(2, 3, *size)
        given = images if resize else model.preprocessing.fitted(images).byte()
        torch.testing.assert_close(program(given), model(images))
        if resize:
            (logits,) = onnxruntime.InferenceSession(files["onnx"]).run(
                None, {"images": given.numpy()}
            )
            torch.testing.assert_close(torch.from_numpy(logits), model(images))
