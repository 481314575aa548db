import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from s4ext.data.source import TensorSource, as_source
from s4ext.errors import S4Error

IMAGES = torch.randint(256, (10, 3, 4, 4), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(10) % 7
DATASET = TensorDataset(IMAGES, LABELS)
PIL_SAMPLES = [(Image.fromarray(x.permute(1, 2, 0).numpy()), int(y)) for x, y in DATASET]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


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
        images, labels = torch.utils.data.default_collate(samples)
        return images / 2, labels

    loader = DataLoader(DATASET, 2, sampler=SubsetRandomSampler([5, 1, 8]), collate_fn=halve)
    images, _ = as_source(loader).read(slice(None))
    assert torch.equal(images, IMAGES[[1, 5, 8]] / 2)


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
    images, _ = as_source(samples, channels=3, image_size=4).read(slice(None))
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
