"""The limits on YAML, by each way that it comes in."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext import S4Error, SearchSpace, Subnet
from s4ext.config.reading import overridden, read_settings
from s4ext.yaml_text import as_yaml, parse_yaml
from tests.pretrained.checkpoints import YAML


def levels(first, next_level, count=30):
    later = (f"a{i}: &a{i} {next_level.replace('@', f'*a{i - 1}')}" for i in range(1, count))
    return "\n".join([f"a0: &a0 {first}", *later])


EXCESSES = {
    "size": ("#" * 65_537, "over 64 KiB"),
    "values": (f"a: [{'1,' * 30_000}]", "2,000 names and values"),
    "laughs": (levels("lol", "[@, @, @, @, @, @, @, @, @]"), "line 5: .*2,000 names and values"),
    "merges": (levels("{k: v}", "{<<: [@, @, @, @]}"), "2,000 names and values"),
    "long text": (levels("x" * 30_000, "[@, @]", 2), "64 KiB of text"),
    "brackets": ("a: " + "[" * 60_000, "20 levels"),
    "braces": ("{a: " * 15_000, "20 levels"),
    "dashes": ("- " * 30_000, "20 levels"),
    "nested aliases": (levels("x", "[@]"), "line 21: .*20 levels"),
    "own list": ("a: &a [1, *a]", "alias is inside the value"),
    "own merge": ("a: &a\n  b: {<<: *a}", "line 2: this alias is inside"),
}
READERS = {
    "config": lambda path: read_settings(str(path)),
    "--set": lambda path: overridden({}, [f"space={path.read_text()}"], {}),
    "space": SearchSpace.from_autoformer,
    "subnet": Subnet.from_autoformer,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(("text", "message"), EXCESSES.values(), ids=EXCESSES)
def test_excess_is_refused_in_a_short_message(tmp_path, read, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(S4Error, match=message) as refusal:
        read(tmp_path / "a.yaml")
    assert len(str(refusal.value).replace(str(tmp_path), "")) < 200


@pytest.mark.parametrize(
    ("text_of", "limit"),
    [
        (lambda count: "a" + " " * (count - 1), 65_536),
        (lambda count: f"[{'x,' * (count - 1)}]", 2000),
        (lambda count: "[" * count + "x" + "]" * count, 20),
    ],
)
def test_the_limits_are_exactly_those_stated(text_of, limit):
    assert parse_yaml(text_of(limit), "it") == yaml.safe_load(text_of(limit))
    with pytest.raises(S4Error):
        parse_yaml(text_of(limit + 1), "it")


PIECES = [*"[]{}:,-?#|>'\"\\\n\t a1", ": ", "&a ", "*a", "<<: ", "---\n", "%YAML ", "\\UFFFFFFFF"]
TAGS = [f"!!{tag} " for tag in ("int", "bool", "timestamp", "binary", "set", "omap", "map", "x")]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES + TAGS), max_size=12).map("".join))
def test_any_text_is_read_or_refused_with_its_origin(text):
    try:
        parse_yaml(text, "the text")
    except S4Error as error:
        assert str(error).startswith("the text")


@pytest.mark.parametrize(("old", "new"), [(" ", "\N{NO-BREAK SPACE}"), ("- 24", "- '24'")])
def test_a_retyped_autoformer_file_means_the_same(tmp_path, old, new):
    assert old in YAML
    (tmp_path / "clean.yaml").write_text(YAML)
    (tmp_path / "typed.yaml").write_bytes(YAML.replace(old, new).encode())
    for read in (SearchSpace.from_autoformer, Subnet.from_autoformer):
        assert read(tmp_path / "typed.yaml") == read(tmp_path / "clean.yaml")


def test_a_repeated_key_in_an_autoformer_file_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text(f"{YAML}\nSEARCH_SPACE: {{}}")
    with pytest.raises(S4Error, match="SEARCH_SPACE is already set on line"):
        SearchSpace.from_autoformer(tmp_path / "a.yaml")


def test_what_is_written_reads_back_here_and_in_pyyaml():
    texts = ["007", "no", "2024-01-01", "1:30", "null", "café: " + "long words " * 20]
    settings = {"texts": texts, "b": {"lr": 1e-5, "lists": [[1, 2], [3]], "none": None}, "a": {}}
    written = as_yaml(settings)
    assert yaml.safe_load(written) == settings and list(yaml.safe_load(written)) == list(settings)
    assert parse_yaml(written, "it")["texts"] == texts and "\n  lists: [[1, 2], [3]]\n" in written
