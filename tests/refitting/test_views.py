import pytest
import torch

from s4ext import S4Error
from s4ext.data import as_source
from s4ext.refitting import Views
from tests.refitting.models import original, pictures


def views_of(images, count, seed=0, size=7):
    views = Views(as_source(images, labelled=False), original(), count, seed)
    return torch.cat(list(views.batches(size)))


def matches(views, images):
    return (views[:, None] - images).flatten(2).abs().amax(2) < 1e-4


def test_views_are_the_images_then_their_mirror_images_and_then_new():
    images = pictures(original(), 5)
    views = views_of(images, 17)
    assert len(views) == 17
    assert matches(views[:5], images).sum(0).tolist() == [1] * 5
    assert matches(views[5:10], images.flip(3)).sum(0).tolist() == [1] * 5
    assert matches(views, views).sum() == 17
    assert torch.equal(views, views_of(images, 17))
    assert not torch.equal(views, views_of(images, 17, seed=1))


def test_fewer_views_sample_all_the_images_and_preprocess_them():
    images = torch.randint(256, (40, 3, 20, 20), generator=torch.manual_seed(0)).byte()
    picked = matches(views_of(images, 10), original().preprocessing(images)).sum(0)
    assert (picked.sum(), picked.max()) == (10, 1) and picked[20:].any()


def test_images_that_are_not_finite_are_refused():
    images = pictures(original(), 3)
    images[1, 0, 0, 0] = torch.nan
    with pytest.raises(S4Error, match="NaN"):
        views_of(images, 3)
