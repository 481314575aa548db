import numpy as np
import pytest
import torch

import s4ext
from s4ext.data.statistics import channel_statistics, data_digest
from tests.data.parquet_files import noise


def test_channel_statistics_are_numpys():
    pixels = noise(1500, side=3) // np.array([1, 2, 5], dtype=np.uint8)
    mean, std = channel_statistics(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    assert mean == pytest.approx((pixels / 255).mean((0, 1, 2)))
    assert std == pytest.approx((pixels / 255).std((0, 1, 2)))


def test_a_blank_channel_can_be_divided_by():
    assert channel_statistics(torch.zeros(2, 1, 2, 2, dtype=torch.uint8))[1][0] > 0


def test_the_digest_sees_one_pixel_or_label_of_any_split():
    data = s4ext.load_data("builtin:demo")
    digests = {data_digest(data), data_digest(s4ext.load_data("builtin:demo"))}
    assert len(digests) == 1
    for split in (data.train, data.val, data.test):
        for values in (split.images, split.labels):
            values.view(-1)[-1] ^= 1
            digests.add(data_digest(data))
    assert len(digests) == 7
