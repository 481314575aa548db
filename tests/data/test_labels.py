"""Labels that are numbers, in every layout."""

import numpy as np
import pytest

import s4ext
from tests.data.image_files import classes_by_image, write
from tests.data.parquet_files import noise, write_split

pytestmark = pytest.mark.filterwarnings("ignore::s4ext.S4Warning")
IMAGES, CODES = noise(6), [90210, 1001, 2040, 5_000_000_000, 1001, 2040]


def as_parquet(root):
    write_split(root / "test-0.parquet", IMAGES[:2], CODES[:2])
    write_split(root / "test-1.parquet", IMAGES[2:], CODES[2:])
    return root


def as_npz(root):
    np.savez(root / "test.npz", IMAGES, np.array(CODES, float))
    return root


def as_folders(root):
    for number, (image, code) in enumerate(zip(IMAGES, CODES, strict=True)):
        write(root / f"test/{code}/{number}.png", image)
    return root


def as_table(root):
    for number, image in enumerate(IMAGES):
        write(root / f"{number}.png", image)
    write(root / "test.csv", "\n".join(f"{number}.png,{code}" for number, code in enumerate(CODES)))
    return root


def as_arrays(_):
    return {"test": (IMAGES, CODES)}


@pytest.mark.parametrize("layout", [as_parquet, as_npz, as_folders, as_table, as_arrays])
def test_each_number_that_occurs_is_one_class(tmp_path, layout):
    source = layout(tmp_path)
    expected = {image.tobytes(): str(code) for image, code in zip(IMAGES, CODES, strict=True)}
    data = s4ext.load_data(source)
    assert data.class_names == ("1001", "2040", "90210", "5000000000")
    assert classes_by_image(data, "test") == expected
    by_name = s4ext.load_data(source, class_names=["7", *data.class_names[::-1]])
    assert classes_by_image(by_name, "test") == expected


def test_a_split_may_lack_a_number_but_not_add_one():
    train = (IMAGES[:3], [10, 20, 30])
    data = s4ext.load_data({"train": train, "test": (IMAGES[3:5], [30, 10])})
    assert data.test.labels.tolist() == [2, 0]
    with pytest.raises(s4ext.S4Error, match="class '0', which the train dataset lacks"):
        s4ext.load_data({"train": train, "test": (IMAGES[3:], [0, 1, 2])})


@pytest.mark.parametrize("names", [["a", "b", "c"], ["10", "20", "30"], ["0", "1", "2"]])
def test_numbers_from_zero_are_positions_among_the_names_given(names):
    data = s4ext.load_data({"test": (IMAGES[:2], [2, 0])}, class_names=names)
    assert data.test.labels.tolist() == [2, 0]
