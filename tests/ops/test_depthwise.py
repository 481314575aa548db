import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.cases import DepthwiseCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("images", "side", "channels"), [(1, 28, 64), (2, 7, 756), (5, 1, 54), (3, 2, 1), (2, 14, 27)]
)
def test_depthwise_meets_the_tolerance(target, layout, fused, images, side, channels):
    DepthwiseCase(target, images, side, channels, fused=fused, layout=layout).check()


def test_a_value_does_not_depend_on_other_images_or_channels(target):
    case = DepthwiseCase(target, 5, 6, 100)
    whole = case.run()
    case.x, case.filters, case.bias = case.x[..., :45], case.filters[:, :45], case.bias[:45]
    case.layout = "misaligned"
    assert_same_bits(case.run(images=slice(3, 4)), whole[3:4, :, :45])


@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes(target, data):
    side, channels = data.draw(st.integers(1, 17)), data.draw(st.integers(1, 140))
    options = {"layout": data.draw(st.sampled_from(LAYOUTS)), "fused": data.draw(st.booleans())}
    DepthwiseCase(target, 2, side, channels, **options).check()
