"""A cache is no more readable by others than its dataset."""

import json
import stat

import pytest
import torch

from loaders import Cache, Encoder, Loader, Source
from tests.helpers import picture, write_pairs
from tests.shards import write_tars

pytestmark = pytest.mark.posix


def modes_after_an_epoch(source, cache, **settings):
    list(Loader(source, 4, image_size=8, cache=Cache(cache, **settings), workers=0))
    return {stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir() if path.suffix in (".data", ".index")}


@pytest.mark.parametrize(
    "closed, mode, expected",
    [("", 0o755, 0o644), ("", 0o750, 0o640), ("", 0o700, 0o600), ("..", 0o700, 0o600), ("071.jpg", 0o600, 0o600)],
)
def test_it_has_the_readers_of_the_files_and_of_the_folders_above_them(public, closed, mode, expected):
    data = write_pairs(public / "home" / "set", 130)
    (data / closed).chmod(mode)
    assert modes_after_an_epoch(data, public / "cache") == {expected}


def test_embeddings_have_the_readers_of_the_captions(public):
    data = write_pairs(public / "set", 130)
    (data / "071.txt").chmod(0o600)
    encoder = Encoder(lambda batch: torch.ones(len(batch["caption"])), "ones")
    assert modes_after_an_epoch(data, public / "cache", embeddings=encoder, pixels=False) == {0o600}


@pytest.mark.parametrize("origin", ["a late sidecar", "a joined file", "joined records", "records of paths"])
def test_captions_from_elsewhere_close_a_store_that_was_open(public, origin):
    data = write_pairs(public / "set", 130)
    settings = {"embeddings": Encoder(lambda batch: torch.ones(len(batch["caption"])), "ones"), "pixels": False}
    assert modes_after_an_epoch(data, public / "cache", **settings) == {0o644}
    records = [{"image": str(path), "stem": path.stem, "note": "secret"} for path in sorted(data.glob("*.jpg"))]
    notes = [{"stem": record["stem"], "note": "secret"} for record in records]
    if origin == "a late sidecar":
        for note in notes:
            (data / f"{note['stem']}.json").write_text(json.dumps(note))
        private = data / "101.json"
    else:
        private = public / "notes.json"
        private.write_text(json.dumps(notes))
    private.chmod(0o600)
    source = {
        "a late sidecar": Source(data, text="note"),
        "a joined file": Source(data, text="note", join=private, key="stem"),
        "joined records": Source(data, text="note", join=notes, key="stem"),
        "records of paths": Source(records, text="note"),
    }[origin]
    assert modes_after_an_epoch(source, public / "cache", **settings) == {0o600}


def test_one_private_shard_closes_a_cache_that_was_open(public):
    write_tars(public / "set")
    assert modes_after_an_epoch(public / "set", public / "cache") == {0o644}
    max((public / "set").glob("*.tar")).chmod(0o600)
    assert modes_after_an_epoch(public / "set", public / "cache") == {0o600}


def test_data_that_is_in_no_file_is_private_until_its_owner_shares_it_with_a_group(public):
    records = [{"image": picture(16, 16, n), "caption": "a"} for n in range(4)]
    assert modes_after_an_epoch(records, public / "cache") == {0o600}
    for path in (public / "cache").iterdir():
        path.chmod(0o660)
    assert modes_after_an_epoch(records, public / "cache") == {0o660}
