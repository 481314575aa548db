import pytest

from s4ext.config.digits import SCALES, percent, percent_and_error


@pytest.mark.parametrize(
    ("correct", "images", "shown"),
    [
        (2, 3, "67%"),
        (53, 60, "88%"),
        (998, 999, ">99%"),
        (1, 999, "<1%"),
        (999, 999, "100%"),
        (919, 1000, "91.9%"),
        (40_617, 50_000, "81.2%"),
        (49_999, 50_000, ">99.9%"),
        (812_345, 1_000_000, "81.23%"),
    ],
)
def test_a_share_has_the_digits_that_its_images_support(correct, images, shown):
    assert percent(correct / images, images) == shown


def test_no_score_on_a_sample_is_shown_as_exact():
    assert percent_and_error(1.0, 0.0, 12) == "100% ±8"
    assert percent_and_error(0.9999, 0.00004, 50_000) == ">99.9% ±0.1"


@pytest.mark.parametrize(
    ("metric", "gain", "error", "shown"),
    [
        ("accuracy", 0.01234, 0.0031, ("+1.2", "0.3")),
        ("accuracy", -0.0001, 0.0097, ("+0", "1")),
        ("accuracy", 0.0, 0.0, ("+0", "0")),
        ("loss", -0.01234, 0.0021, ("-0.012", "0.002")),
    ],
)
def test_a_gain_ends_at_the_first_digit_of_its_error(metric, gain, error, shown):
    assert (SCALES[metric].gain_text(gain, error), SCALES[metric].error_text(error)) == shown
