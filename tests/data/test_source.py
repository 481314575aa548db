import random
from collections import UserDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from s4ext.data import as_source
from s4ext.data.source import TensorSource
from s4ext.errors import S4Error
from s4ext.preprocessing import Preprocessing

IMAGES = torch.randint(256, (10, 3, 4, 4), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(10) % 7
DATASET = TensorDataset(IMAGES, LABELS)
PIL_SAMPLES = [(Image.fromarray(x.permute(1, 2, 0).numpy()), int(y)) for x, y in DATASET]
ROWS = [{"image": None, "pixel_values": x, "labels": int(y)} for x, y in DATASET]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


def as_dict(rows):
    images, labels = default_collate([(row["pixel_values"], row["labels"]) for row in rows])
    return {"pixel_values": images, "labels": labels}


FORMS = {
    "tensors": lambda: (IMAGES, LABELS),
    "numpy": lambda: (IMAGES.numpy(), LABELS.numpy().astype(np.uint8)),
    "list of labels": lambda: (IMAGES, LABELS.tolist()),
    "dataset": lambda: DATASET,
    "pil": lambda: PIL_SAMPLES,
    "shuffled loader": lambda: DataLoader(DATASET, 4, shuffle=True, drop_last=True),
    "loader with workers": lambda: DataLoader(DATASET, 4, num_workers=2),
    "iterable": Stream,
    "iterable loader": lambda: DataLoader(Stream(), 3),
    "loader of whole batches": lambda: DataLoader(
        DATASET, None, sampler=BatchSampler(RandomSampler(DATASET), 4, drop_last=True)
    ),
    "weighted loader": lambda: DataLoader(DATASET, 4, sampler=WeightedRandomSampler(LABELS + 1, 5)),
    "drawing with replacement": lambda: DataLoader(DATASET, sampler=RandomSampler(DATASET, True)),
    "dict batch": lambda: UserDict(pixel_values=IMAGES, labels=LABELS),
    "dict samples": lambda: ROWS,
    "batches of one": lambda: [{"pixel_values": x[None], "label": y} for x, y in DATASET],
    "loader of dicts": lambda: DataLoader(ROWS, 4, collate_fn=as_dict),
}
UNLABELLED = {
    "tensor": lambda: IMAGES,
    "array": IMAGES.numpy,
    "list of tensors": lambda: list(IMAGES),
    "list of pictures": lambda: [picture for picture, _ in PIL_SAMPLES],
    "dataset of images": lambda: TensorDataset(IMAGES),
    "loader of images": lambda: DataLoader(IMAGES, 4),
    "dict of images": lambda: {"pixel_values": IMAGES},
    "withheld labels": lambda: TensorDataset(IMAGES, -torch.ones(10)),
    "file names for labels": lambda: (IMAGES, ["a.png"] * 10),
    "split of other classes": lambda: TensorSource(IMAGES, LABELS, "tuvwxyz"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_images_and_leaves_the_generator_alone(form):
    state = torch.get_rng_state()
    source = as_source(FORMS[form](), num_classes=7).resident("cpu", 0)
    assert len(source) == 10
    for indices in (slice(2, 99), torch.tensor([9, 0, 0, 4]), slice(0)):
        images, labels = source.read(indices)
        assert torch.equal(images, IMAGES[indices])
        assert torch.equal(labels, LABELS[indices]) and labels.dtype == torch.int64
    assert torch.equal(state, torch.get_rng_state())


def test_a_loader_keeps_its_sampler_and_its_collate_function():
    def halve(samples):
        images, labels = default_collate(samples)
        return images // 2, labels

    loader = DataLoader(DATASET, 2, sampler=SubsetRandomSampler([5, 1, 8]), collate_fn=halve)
    images, _ = as_source(loader).read(slice(None))
    assert torch.equal(images, IMAGES[[1, 5, 8]] // 2)


def test_a_dataset_is_read_only_where_asked():
    asked = []

    class Recording(TensorDataset):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    as_source(Recording(IMAGES, LABELS)).read(torch.tensor([3, 6]))
    assert asked == [3, 6]


def test_pil_images_of_mixed_modes_and_sizes_become_what_is_asked():
    samples = [(Image.new("L", (9, 5), 70), 0), (Image.new("RGB", (3, 3), (70, 70, 70)), 1)]
    wanted = Preprocessing(4, [0.5] * 3, [0.5] * 3)
    images, _ = as_source(samples, preprocessing=wanted).read(slice(None))
    assert torch.equal(images, torch.full((2, 3, 4, 4), 70, dtype=torch.uint8))
    with pytest.raises(S4Error, match=r"\[1, 5, 9\] and .* \[3, 3, 3\]"):
        as_source(samples).read(slice(None))


def test_data_moves_to_the_device_only_if_it_fits():
    source = as_source((IMAGES, LABELS))
    assert source.resident("meta", 10_000).images.is_meta
    streamed = source.resident("meta", 100)
    assert not isinstance(streamed, TensorSource)
    assert all(part.is_meta for part in streamed.read(slice(2)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[:9]), "10 images but 9 labels"),
        ((IMAGES[:0], LABELS[:0]), "0 images"),
        ([], "0 images"),
        ((IMAGES, LABELS + 0.5), "integers, not torch.float32 such as 0.5"),
        ((IMAGES, ["cat"] * 10), "cat"),
        ((IMAGES, LABELS + 1), "label 7 is out of range"),
        (TensorDataset(IMAGES, LABELS - 1), "label -1 is out of range"),
        ((IMAGES[:, 0], LABELS), r"not \[10, 4, 4\]"),
        ((IMAGES.long(), LABELS), "torch.int64"),
        (TensorDataset(IMAGES), "not 1 values"),
        ("folder", "not str"),
    ],
)
def test_wrong_data_is_named(data, message):
    with pytest.raises(S4Error, match=message):
        as_source(data, num_classes=7).read(slice(None))


@pytest.mark.parametrize("index", [-1, 10])
@pytest.mark.parametrize("data", [(IMAGES, LABELS), DATASET])
def test_an_index_out_of_range_is_named(data, index):
    with pytest.raises(S4Error, match=f"index {index} is out of range"):
        as_source(data).read(torch.tensor([index]))


@pytest.mark.parametrize("form", FORMS | UNLABELLED)
def test_labels_are_not_needed_for_logits(form):
    source = as_source((FORMS | UNLABELLED)[form](), class_names=["a", "b"], labelled=False)
    images, labels = source.read(slice(None))
    assert torch.equal(images, IMAGES) and labels.tolist() == [0] * 10


class Evens(Sampler):
    def __iter__(self):
        return iter(random.sample(range(0, 10, 2), 3))


@pytest.mark.parametrize(
    ("sampler", "shares"),
    [
        (WeightedRandomSampler([0, 1, 1, 6] + [0] * 6, 3), [0, 1 / 8, 1 / 8, 6 / 8] + [0] * 6),
        (RandomSampler(DATASET, num_samples=3, generator=torch.Generator()), [0.1] * 10),
        (Evens(), [0.2, 0] * 5),
    ],
)
def test_training_draws_a_sampler_anew_for_each_epoch(sampler, shares):
    state = random.getstate()
    source = as_source(DataLoader(DATASET, 2, sampler=sampler), training=True)
    orders = torch.stack([source.epoch_order(seed) for seed in range(300)])
    assert (source.batch_size, source.epoch_size) == (2, 3)
    assert torch.equal(source.read(orders[7])[0], IMAGES[orders[7]])
    assert torch.equal(source.epoch_order(7), orders[7]) and random.getstate() == state
    found = orders.flatten().bincount(minlength=10) / 900
    assert found.tolist() == pytest.approx(shares, abs=0.05)
    assert (found > 0).tolist() == [share > 0 for share in shares]


def test_a_shuffled_loader_trains_as_its_dataset_does():
    source = as_source(DataLoader(DATASET, 4, shuffle=True), training=True)
    assert torch.equal(source.epoch_order(3), as_source(DATASET).epoch_order(3))
    assert (source.batch_size, as_source(DATASET).batch_size) == (4, None)


def test_images_of_no_weight_are_not_scored():
    loader = DataLoader(DATASET, sampler=WeightedRandomSampler([0, 9, 0, 1], 50))
    assert torch.equal(as_source(loader).read(slice(None))[0], IMAGES[[1, 3]])


@pytest.mark.parametrize("wrap", [tuple, lambda pair: TensorDataset(*pair)])
def test_floats_must_be_normalised(wrap):
    stars = torch.zeros(10, 1, 32, 32).index_fill_(3, torch.tensor(0), 1).tril_(-31)
    for fine in (IMAGES / 255, (IMAGES / 255 - 0.45) / 0.22, (stars - stars.mean()) / stars.std()):
        assert torch.equal(as_source(wrap((fine, LABELS))).read(slice(None))[0], fine)
    for raw in (IMAGES.float(), IMAGES.half() - 128, IMAGES * 257.0, stars * 255):
        with pytest.raises(S4Error, match="must be normalised, and these run from"):
            as_source(wrap((raw, LABELS))).read(slice(None))


def folder(classes, labels=(0, 1, 1), **attributes):
    dataset = TensorDataset(IMAGES[: len(labels)], torch.tensor(labels))
    vars(dataset).update(classes=classes, **attributes)
    return dataset


@pytest.mark.parametrize(
    "data",
    [
        TensorSource(IMAGES[:3], torch.tensor([0, 1, 1]), ["cat", "dog", "no images"]),
        folder(["cat", "dog"]),
        folder(["Cat", "dog, hound"]),
        folder(["2", "0"]),
        DataLoader(Subset(folder(["cat", "dog"]), [0, 1, 2]), 2),
        ConcatDataset([folder(["cat"], [0]), folder(["cat", "dog"], [1, 1])]),
        folder(None, [2, 0, 0]),
        folder(["a", "b"], [2, 0, 0], target_transform=int),
        folder(["a", "b"], [2, 0, 0], class_to_idx={"a": 2, "b": 0}),
    ],
)
def test_labels_count_along_the_networks_classes(data):
    for _ in range(2):
        source = as_source(data, num_classes=3, class_names=["dog", "emu", "cat"])
        assert source.read(slice(None))[1].tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    ("names", "count", "labels"),
    [(["cat", "dog"], 3, [0, 1, 1]), (["0", "2"], 3, [0, 2, 2]), (["7", "900"], 2, [0, 1, 1])],
)
def test_a_network_without_names_goes_by_position(names, count, labels):
    assert as_source(folder(names), num_classes=count).read(slice(None))[1].tolist() == labels


def test_classes_that_cannot_be_matched_are_refused():
    with pytest.raises(S4Error, match=r"class 'yak', and the network's classes are \['cat', 'dog'"):
        as_source(folder(["cat", "yak"]), class_names=["cat", "dog"]).read(slice(None))
    with pytest.raises(S4Error, match="list their classes differently"):
        as_source(ConcatDataset([folder(["cat", "dog"]), folder(["dog", "emu"])]))
