"""A skipped file's kind and detail are data, whichever way the file was found."""

import json
import pickle

import pytest

from loaders import Loader, Shards, Source
from loaders.checks import whole_number
from loaders.errors import SettingError
from loaders.sources import account
from loaders.sources.account import Reason, Skipped, skipped_from_json
from tests.helpers import LENIENT, write_files
from tests.shards import jpeg, tar_bytes


def test_a_skipped_file_is_still_a_pair_of_texts():
    file = Skipped("a.jpg", Reason(account.UNREADABLE_HEADER, "it is empty"))
    assert file == ("a.jpg", "unreadable header: it is empty")
    assert json.dumps(file._asdict()) == '{"path": "a.jpg", "reason": "unreadable header: it is empty"}'


def test_the_kind_does_not_depend_on_the_wording():
    file = pickle.loads(pickle.dumps(Skipped("a.jpg", Reason("lost: for good", "byte 7: zero"))))
    assert file.kind == "lost: for good"
    assert file.detail == "byte 7: zero"


@pytest.mark.parametrize(
    "stored, kind, detail",
    [
        ("cut-off or damaged shard: it is a pointer: pull it", account.CUT_SHARD, "it is a pointer: pull it"),
        ("unreadable header: empty", account.UNREADABLE_HEADER, "empty"),
        ("unusable record: a link", account.BROKEN_RECORD, "a link"),
        ("no file of this name: mask.png", account.NO_PARTNER, "mask.png"),
        ("several files of this name: 2", account.SEVERAL_PARTNERS, "2"),
        ("image with no caption", account.NO_CAPTION, ""),
        ("rows whose download failed: 3", account.FAILED_DOWNLOADS, "3"),
    ],
)
def test_stored_indexes_keep_their_meaning(stored, kind, detail):
    (file,) = skipped_from_json([["a", stored]])
    assert (file.kind, file.detail) == (kind, detail)


def test_a_stored_index_gives_the_kinds_that_a_fresh_one_does(tmp_path):
    members = {"a.jpg": jpeg(0), "a.txt": "a", "b.jpg": b"junk", "b.txt": "b", "c.jpg": jpeg(1)}
    write_files(tmp_path, {"set/0.tar": tar_bytes(members)})
    source = Source(tmp_path / "set", shards=Shards(index=tmp_path / "index"))
    for _ in range(2):
        kinds = {file.path: file.kind for file in Loader(source, 1, errors=LENIENT).skipped}
        assert kinds == {"0.tar/b.jpg": account.UNREADABLE_HEADER, "0.tar/c.jpg": account.NO_CAPTION}


def test_a_limit_holds_whatever_the_setting_is_called():
    assert whole_number("rows of a batch", 10, limit=10) == 10
    with pytest.raises(SettingError, match="rows of a batch must be at most 10, not 11"):
        whole_number("rows of a batch", 11, limit=10)
