"""The user's cache, shard indexes and temporary copies are no more readable than the data that they come from."""

import os
import stat

import pytest

from loaders import Loader, Shards, Source
from loaders.storage.spool import Spool
from loaders.storage.user_cache import cache_folder
from tests.helpers import json_lines, write_files
from tests.shards import write_tars


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def indexed(public, **settings):
    """Opens the shards, and returns the modes of their parts and of the whole indexes."""
    Loader(Source(public / "set", shards=Shards(index=public / "index", **settings)), 2)
    parts = sorted(map(mode_of, public.glob("index/shard-*.npz")))
    return parts, sorted(mode_of(path) for path in public.glob("index/set-*") if path.is_dir())


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_enter_the_users_cache(public, monkeypatch, exists):
    monkeypatch.setenv("XDG_CACHE_HOME", str(public))
    if exists:
        (public / "text-image-loaders").mkdir(0o755)
    assert cache_folder() == public / "text-image-loaders"
    assert mode_of(cache_folder()) == 0o700
    assert mode_of(public) == 0o755


def test_a_part_is_as_open_as_its_shard(public):
    write_tars(public / "set", 3, 2)
    (public / "set/000.tar").chmod(0o600)
    (public / "set/001.tar").chmod(0o640)
    assert indexed(public) == ([0o600, 0o640, 0o644], [0o700])
    assert mode_of(public / "index") == 0o755


def test_an_index_is_closed_once_its_shards_are(public):
    write_tars(public / "set", 2, 2)
    assert indexed(public) == ([0o644, 0o644], [0o755])
    (public / "set").chmod(0o700)
    assert indexed(public) == ([0o600, 0o600], [0o700])


def test_replacement_captions_stay_private(public):
    write_tars(public / "set", 1, 2)
    write_files(public, {"new.jsonl": json_lines({"key": "00000", "caption": "a secret"})})
    (public / "new.jsonl").chmod(0o600)
    indexed(public, captions=public / "new.jsonl")
    (texts,) = [path for path in public.glob("index/set-*/texts") if b"a secret" in path.read_bytes()]
    assert mode_of(texts.parent) == 0o700


def test_the_temporary_copy_has_no_name_and_no_other_reader(public):
    spool = Spool(str(public), 100)
    spool.write(b"a secret")
    assert list(public.iterdir()) == []
    assert mode_of(spool._descriptor) == 0o600
