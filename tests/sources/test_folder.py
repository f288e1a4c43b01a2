"""A folder of pictures and caption files: each file is paired or reported."""

import os

import pytest

from loaders import Captions, Loader
from loaders.errors import DamagedContent, DatasetError
from loaders.sources.caption_cells import MAX_CAPTION_BYTES
from loaders.sources.caption_reading import captions_of
from tests.helpers import encoded, open_folder, picture, write_files

BESIDE = {
    "a.b.jpg": "a.b.txt",
    "a.c.Jpeg": "a.c.TXT",
    "b [1] é.JPG": "b [1] é.caption",
    "c.jfif": "c.jfif.txt",
    "cat/1.png": "cat/1.txt",
    "dog/1.jpg": "dog/1.txt",
}


@pytest.mark.parametrize(
    "pairs, unused",
    [
        (BESIDE, {}),
        ({"images/x/1.jpg": "text/x/1.txt", "images/y/1.jpg": "text/y/1.txt"}, {}),
        ({"x/1.jpg": "text/x/1.txt", "y/1.jpg": "text/y/1.txt"}, {}),
        ({"a/b/7.jpg": "c/7.txt"}, {}),
        ({"a.jpg": "a.txt"}, {"a.caption": "no image", "._a.jpg": "hidden", "b.jpg": "no caption", "x.npz": "neither"}),
        ({"dog/1.jpg": "dog/1.txt"}, {"cat/1.jpg": "no caption"}),
        ({"k.jpg": "k.txt"}, {"a/1.jpg": "ambiguous", "b/1.jpg": "ambiguous", "text/1.txt": "no image"}),
        ({"k.jpg": "k.txt"}, {"a/1.jpg": "ambiguous", "en/1.txt": "no image", "fr/1.txt": "no image"}),
    ],
)
def test_every_file_is_paired_or_reported(tmp_path, pairs, unused):
    table = open_folder(write_files(tmp_path, dict.fromkeys([*pairs, *pairs.values(), *unused], "")))
    assert list(zip(table.names, table.caption_files)) == sorted(pairs.items())
    reasons = dict(table.account.skipped)
    assert reasons.keys() == unused.keys()
    assert all(words in reasons[path] for path, words in unused.items())


@pytest.mark.posix
def test_links_are_followed_survived_and_reported(tmp_path, caplog):
    write_files(tmp_path, {"elsewhere/a.jpg": "", "elsewhere/a.txt": "", "set/b.txt": "", "set/.git/c.jpg": ""})
    root = tmp_path / "set"
    for name, target in {"b.jpg": "../elsewhere/a.jpg", "d": "../elsewhere", "loop": ".", "e.jpg": "e.jpg"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.jpg")
    table = open_folder(root)
    assert list(table.names) == ["b.jpg", "d/a.jpg"]
    assert [path for path, _ in table.account.skipped] == [".git/", "e.jpg", "loop/", "pipe.jpg"]
    assert "broken link, such as 'e.jpg'" in caplog.text


@pytest.mark.posix
def test_a_name_that_is_not_utf8(tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    write_files(tmp_path, {f"{stem}.jpg": encoded(picture(8, 8)), f"{stem}.txt": "coffee"})
    assert next(iter(Loader(tmp_path, 1)))["key"] == [f"{stem}.jpg"]


def test_unusable_folders_say_what_was_found(tmp_path):
    write_files(tmp_path, {"a.jpg": "", "b.jpg": "", "c.txt": ""})
    for path, words in {"": "found 2 images and 1 captions", "a.jpg": "not a folder", "no": "does not exist"}.items():
        with pytest.raises(DatasetError, match=words):
            open_folder(tmp_path / path)


@pytest.mark.parametrize(
    "content",
    [
        "it’s\nNA".encode(),
        "\ufeff it’s \r\n\r\n \t\r\nNA\r\n".encode(),
        "it’s\rNA".encode(),
        "it’s\nNA".encode("utf-16"),
        "\ufeffit’s\nNA".encode("utf-16-be"),
    ],
)
def test_captions_come_out_clean(tmp_path, content):
    assert captions_of(open_folder(write_files(tmp_path, {"a.jpg": "", "a.txt": content})), 0) == ["it’s", "NA"]


@pytest.mark.parametrize(
    "content, cause",
    [(b" \n", "empty"), ("cat".encode("utf-16-le"), "NUL"), (b"it\x92s", "encoding="), (b"\xff\xfea", "utf-16")]
    + [pytest.param(b"a" * (MAX_CAPTION_BYTES + 1), "limit", id="huge")],
)
def test_unusable_captions(tmp_path, content, cause):
    with pytest.raises(DamagedContent, match=cause):
        captions_of(open_folder(write_files(tmp_path, {"a.jpg": "", "a.txt": content})), 0)


@pytest.mark.parametrize("rule, expected", [("random", {"x", "y"}), ("first", {"x"}), ("all", {"x y"})])
def test_rules_for_several_lines(tmp_path, rule, expected):
    write_files(tmp_path, {"a.jpg": encoded(picture(8, 8)), "a.txt": "x\ny\n"})
    loader = Loader(tmp_path, 1, image_size=4, captions=Captions(lines=rule))
    assert {batch["caption"][0] for _ in range(20) for batch in loader} == expected
