import json

import pytest
import timm
import torch

from s4ext import S4Error, Supernet
from tests.pretrained.originals import CLASSES, timm_vit, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no image processor")


def rows_of(source, head, names):
    supernet = Supernet.from_pretrained(source, class_names=names, order=False)
    assert supernet.class_names == tuple(names)
    same = (supernet.head.weight[:, None] == head.weight).all(-1)
    same &= supernet.head.bias[:, None] == head.bias
    return [row.nonzero().item() if row.any() else None for row in same]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["Zebra", "sea_lion", "tench"], [4, 1, 0]),
        (CLASSES, [0, 1, 2, 3, 4]),
        (["zebra", "a", "tench", "sea lion", "b"], [4, None, 0, 1, None]),
        (["a", "b", "c", "d", "e"], [None] * 5),
        (["0", "1", "2", "3", "4"], [0, 1, 2, 3, 4]),
        (["0", "1"], [None, None]),
    ],
)
def test_the_head_keeps_the_rows_of_classes_that_it_knows(names, rows):
    model = transformers_model()
    assert rows_of(model, model.classifier, names) == rows


@pytest.mark.parametrize("labels", [[0, 1, 2], ["LABEL_0", "LABEL_1", "LABEL_2"], None])
def test_a_model_without_names_goes_by_position(tmp_path, labels):
    model = transformers_model(id2label=dict(enumerate("xyz")))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["id2label"] = labels and dict(enumerate(labels))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert rows_of(tmp_path, model.classifier, ["c", "a", "b"]) == [0, 1, 2]
    assert rows_of(tmp_path, model.classifier, ["c", "a"]) == [None, None]


LETTERS = "abcdefghijkl"


@pytest.mark.parametrize(
    "config",
    [
        {"label_names": list(LETTERS)},
        {"label_names": dict(sorted((str(row), name) for row, name in enumerate(LETTERS)))},
        {"label_names": {11: "l", 2: "c", 0: "a", 1: "b", 5: "f", 7: "h"}},
        {"label_names": {name: row for row, name in reversed(list(enumerate(LETTERS)))}},
        {
            "label_names": [f"/m/{name}" for name in LETTERS],
            "label_descriptions": {f"/m/{name}": name for name in LETTERS},
        },
    ],
)
def test_timms_labels_in_every_form(config):
    model = timm_vit(num_classes=12)
    model.pretrained_cfg = config
    assert rows_of(model, model.head, ["l", "z", "c"]) == [11, None, 2]


@pytest.mark.parametrize("classes", [1000, 11821])
def test_wordnet_ids_tell_imagenets_cranes_apart(classes):
    model = timm_vit(num_classes=classes)
    model.pretrained_cfg = {"num_classes": classes}
    ids = timm.data.ImageNetInfo(timm.data.infer_imagenet_subset(model)).label_names()
    names = ["n03126707", "n02012849", "zebra"]
    expected = [ids.index(each) for each in ("n03126707", "n02012849", "n02391049")]
    assert rows_of(model, model.head, names) == expected
    assert rows_of(model, model.head, ["crane", "zebra"]) == [None, expected[2]]


def test_names_must_be_as_many_as_the_classes():
    with pytest.raises(S4Error, match="3 class names for 2 classes"), torch.no_grad():
        Supernet.from_pretrained(transformers_model(), num_classes=2, class_names=CLASSES[:3])
