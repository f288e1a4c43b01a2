"""What is done for a whole task at once gives the same as doing it for one sample at a time."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders import Captions, Crop, Loader, native
from loaders.cache import text as remembered
from loaders.fields.rows import Rows, as_index
from loaders.storage import files
from loaders.tokenizers import SimpleTokenizer, YttmTokenizer
from loaders.tokenizers.bpe import unpack_ids
from loaders.tokenizers.encoder import TextEncoder
from tests.helpers import DATA, epochs, hugging_face_clip, using_routines, valid_rows, write_files, write_pairs
from tests.shards import write_tars

WORDS = [
    "a",
    "Fox",
    "it's",
    "aaaaaaa",
    "42",
    "...",
    "&amp;",
    "café",
    "東京",
    "<|endoftext|>",
    "x" * 90,
    " ",
    "  ",
    "\t",
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(st.characters(max_codepoint=127), max_size=5)).map("".join)


def make(source, **changes):
    return Loader(source, 4, **{"image_size": 8, "tokenizer": "simple", "workers": 0, **changes})


@pytest.fixture(scope="module", params=[SimpleTokenizer, lambda: YttmTokenizer(DATA / "yttm.model")])
def twin_encoders(request):
    return TextEncoder(request.param(), 77), TextEncoder(request.param(), 77)


@given(st.lists(TEXTS, max_size=4))
def test_native_tokens_are_pythons(twin_encoders, texts):
    quick, slow = twin_encoders
    assert native.text
    ids = list(map(unpack_ids, quick.try_encoding(texts)))
    with using_routines("off"):
        assert ids == list(map(slow.all_ids, texts))


@pytest.mark.tooling
@pytest.mark.parametrize("pads", [False, True])
def test_a_hugging_face_tokenizer_gives_the_same_ids_for_many_captions(pads):
    transformers = pytest.importorskip("transformers")

    class Padding(transformers.CLIPTokenizer):
        def __call__(self, texts, **options):
            return super().__call__(texts, padding=True, **options)

    tokenizer = hugging_face_clip(SimpleNamespace(CLIPTokenizer=Padding) if pads else transformers)
    texts = ["", *WORDS, "one two three " * 40]
    assert list(map(unpack_ids, TextEncoder(tokenizer, 77).try_encoding(texts))) == list(map(tokenizer.encode, texts))


def test_ids_may_come_as_whole_floats(tmp_path):
    tokenizer = SimpleNamespace(encode=lambda text: np.array([1.0, 2.0]))
    batch = next(iter(make(write_pairs(tmp_path, 4), tokenizer=tokenizer, text_len=3)))
    assert batch["tokens"].tolist() == [[1, 2, 0]] * 4


def test_ranges_that_cannot_be_read_whole_are_left(tmp_path):
    path = str(write_files(tmp_path, {"digits": "0123456789"}) / "digits")
    paths = [path, path, path + ".gone", "", path]
    assert files.try_reading_ranges(paths, [2, 8, 0, 0, 7], [3, 5, 1, 1, 3]) == [b"234", None, None, None, b"789"]


def test_a_stamp_changes_with_its_file_and_is_odd_once_that_has_settled(tmp_path, routines, monkeypatch):
    paths = [str(write_files(tmp_path, {"a.txt": "a"}) / "a.txt"), ""]
    monkeypatch.setattr(files, "_SETTLED_NANOSECONDS", 10**13)
    fresh, absent = files.stamps(paths)
    assert fresh
    assert fresh % 2 == 0
    assert absent == 0
    monkeypatch.setattr(files, "_SETTLED_NANOSECONDS", -(10**9))
    assert files.stamps(paths)[0] == fresh + 1
    os.utime(paths[0], (1, 1))
    assert files.stamps(paths)[0] not in (0, fresh, fresh + 1)


@pytest.mark.parametrize("write", [lambda folder: write_pairs(folder, 40), write_tars])
def test_sound_files_are_never_read_one_by_one(tmp_path, write, monkeypatch):
    source = write(tmp_path)
    changes = {"crop": Crop(scale=(0.5, 1)), "captions": Captions(shuffle_tags=True)}
    with using_routines("off"):
        expected = [(row["key"], row["caption"]) for row in valid_rows(epochs(make(source, **changes)))]
    monkeypatch.setattr(Rows, "_read_one", lambda *_: pytest.fail("a file was read alone"))
    assert [(row["key"], row["caption"]) for row in valid_rows(epochs(make(source, **changes)))] == expected


def test_a_cached_run_tokenizes_only_the_captions_that_it_draws_and_sees_edits(tmp_path, settled, monkeypatch):
    folder = write_pairs(tmp_path / "data", 12)
    make(folder, cache=tmp_path / "cache").prepare()
    tokenized, encode = [], TextEncoder.try_encoding
    monkeypatch.setattr(TextEncoder, "try_encoding", lambda self, some: (tokenized.extend(some), encode(self, some))[1])
    loader = make(folder, cache=tmp_path / "cache")
    drawn = {row["caption"] for row in valid_rows(epochs(loader, 4))}
    assert sorted(tokenized) == sorted(drawn)
    write_files(folder, {"003.txt": "quite another caption"})
    assert "quite another caption" in [row["caption"] for row in valid_rows(epochs(loader))]


def test_remembered_captions_keep_to_their_memory(tmp_path, settled, monkeypatch):
    monkeypatch.setattr(remembered, "_MOST_BYTES", 5000)
    folder = write_pairs(tmp_path / "data", 12)
    write_files(folder, {f"{n:03d}.txt": f"{n} " + "long " * 300 for n in range(12)})
    loader = make(folder, cache=tmp_path / "cache")
    loader.prepare()
    epochs(loader)
    tokenized, encode = [], TextEncoder.try_encoding
    monkeypatch.setattr(TextEncoder, "try_encoding", lambda self, some: (tokenized.extend(some), encode(self, some))[1])
    epochs(loader)
    assert len(set(tokenized)) >= 10


@pytest.mark.parametrize("rows", [[], [0], [2, 3, 4], range(5), [0, 2], [3, 2], [1, 3, 2, 4], [1, 1, 3]])
def test_an_index_picks_the_same_rows_as_their_list(rows):
    assert np.arange(6)[as_index(rows)].tolist() == list(rows)
