"""Huge settings, hostile configs and captions, and control characters in names."""

import html
import logging
import re
from pathlib import Path

import ftfy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loaders
from loaders import Buckets, Cache, Crop, Loader, Picture
from loaders.cli.main import main
from loaders.errors import DatasetError, SettingError
from loaders.tokenizers import repair
from tests.helpers import clip, write_files, write_pairs


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: Loader("nowhere", 1, image_size=1024 * 1024, buckets=True), "image_size is a side.*32,768"),
        (lambda: Loader("nowhere", 1, image_size=(8, 10**5000)), "over 80 digits"),
        (lambda: Loader("nowhere", 1, tokenizer="simple", text_len=int(1e30)), "text_len must be at most 1,048,576"),
        (lambda: Loader("nowhere", 10**30), "batch_size must be at most"),
        (lambda: Loader("nowhere", 1, workers=10**6), "workers must be at most 4,096"),
        (lambda: Loader("nowhere", 1, rank=0, world_size=10**12), "world_size must be at most"),
        (lambda: Loader("nowhere", 1, value_range=(0, 10**400)), "value_range must be two numbers"),
        (lambda: Picture("a", size=512 * 512), "Picture.size must be at most"),
        (lambda: Crop(flip=10**400), "Crop.flip must be a number"),
        (lambda: Cache("a", "9" * 400), "number of bytes"),
        (lambda: Buckets(resolutions=[512 * 512]), "a resolution is a side"),
        (lambda: Buckets(resolutions=list(range(1, 300))), "at most 256 entries"),
        (lambda: Buckets(sizes=[(8, 8)] * 20_001), "at most 20,000 entries"),
        (lambda: Buckets(step=1, max_ratio=1e300).generate(32768**2), "over 20,000 buckets"),
    ],
)
def test_a_huge_setting_is_refused_by_name(make, words):
    with pytest.raises(SettingError, match=words):
        make()


@settings(max_examples=25, derandomize=True)
@given(st.integers(64, 3000), st.integers(1, 8), st.floats(1, 70))
def test_the_search_for_buckets_stops_only_past_the_last(area, step, ratio):
    every = ((height, area // height // step * step) for height in range(step, area + 1, step))
    expected = {size for size in every if max(size) <= ratio * min(size)}
    assert expected <= set(Buckets(step=step, max_ratio=ratio).generate(area))


CONFIGS = {
    "nested too deeply": "batch_size: " + "\n" + "- " * 900,
    "at most 20 digits": "batch_size: " + "9" * 5000,
    "number of bytes": "cache_budget: " + "9" * 5000,
    "steps must be at most": "steps: " + "9" * 19,
    "a key must be a name": "? [a, b]\n: 1",
    "not valid YAML": 'cache: "\\UFFFFFFFF"',
    "no path can hold": 'input_folder: "a\\0b"',
}


@pytest.mark.parametrize("words", CONFIGS)
def test_a_hostile_config_is_one_line(tmp_path, capsys, words):
    assert main(["--config", str(write_files(tmp_path, {"a.yml": CONFIGS[words]}) / "a.yml")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert len(line) < 400


def as_clip_repairs(text):
    return html.unescape(html.unescape(ftfy.fix_text(text)))


PIECES = ["&amp;", "&", "lt;", "<", "\n", "\r\n", " ", "Ã©", "Ã ", "â€™", "e\u0301", "cat", "&#233;", "＆", "ﬁ", "“"]


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_text_is_repaired_as_clip_does(text):
    assert repair.repaired(text) == as_clip_repairs(text)


def test_a_long_line_and_long_numbers_are_repaired_as_clip_does():
    for text in ("the cafÃ© &amp;amp; bar, voilÃ  " * 400, "<&#0000000000065; &#12345678901234; &amp;#00000000066"):
        assert repair.repaired(text) == as_clip_repairs(text)
    assert clip().encode("&#" + "0" * 5000 + "65;") == clip().encode("a")


@pytest.mark.parametrize(
    "text",
    ["&" + "amp;" * 5000, "&" + "#65286;" * 3000, "a" + "\u0301" * 9000 + "\u0316" * 9000, "Â" * 20_000 + "\xa0"],
    ids=["entities", "wide entities", "marks", "mojibake"],
)
def test_repairing_passes_over_short_parts_a_few_times(text, monkeypatch):
    def normalize(form, part):
        lengths.append(len(part))
        return real(form, part)

    def is_bad(part):
        lengths.append(len(part))
        return real_is_bad(part)

    lengths, real, real_is_bad = [], ftfy.unicodedata.normalize, ftfy.is_bad
    monkeypatch.setattr(ftfy.unicodedata, "normalize", normalize)
    monkeypatch.setattr(ftfy, "is_bad", is_bad)
    repair.repaired(text)
    assert max(lengths) <= 2048
    assert len(text) / 2 < sum(lengths) < 20 * len(text)


def test_names_in_the_log_and_in_errors_stay_text(tmp_path, caplog):
    write_files(write_pairs(tmp_path, 2), {"b\x1b[2J.png": "junk", "b\x1b[2J.txt": "a"})
    loader = Loader(tmp_path, 3, image_size=8)
    list(loader)
    logging.getLogger("loaders.sources").warning("100%% of %s", "a\x9b\u202eb")
    logging.getLogger("loaders_of_others").warning("%s", "\x1b[1m")
    *ours, theirs = caplog.messages
    assert all(map(str.isprintable, ours))
    assert "b\\x1b[2J.png" in ours[0]
    assert ours[-1] == "100% of a\\x9b\\u202eb"
    assert theirs == "\x1b[1m"
    assert "b\x1b[2J.png" in loader.damaged["b\x1b[2J.png"]
    with pytest.raises(DatasetError, match=r"gone\\x1b\[2J"):
        Loader(tmp_path / "gone\x1b[2J", 1)


def test_every_logger_of_ours_keeps_text_printable_and_no_other_is_touched():
    package = Path(loaders.__file__).parent
    names = {
        name for path in package.rglob("*.py") for name in re.findall(r'getLogger\("(loaders.*?)"', path.read_text())
    }
    assert "loaders.cache" in names
    assert all(logging.getLogger(name).filters for name in names)
    assert logging.getLogRecordFactory().__module__.partition(".")[0] != "loaders"
