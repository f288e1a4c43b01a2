"""Caption rules: the choice of a line, dropout, tags, triggers and a user's function."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders import Captions, GeneratedData, Loader
from loaders.errors import DatasetError, SampleError, SettingError, StateError
from loaders.sources import prose
from loaders.storage.text import try_decoding
from tests.helpers import DATA, clip, encoded, epochs, hugging_face_clip, picture, valid_rows, write_files

JPEG = encoded(picture(8, 8))
TEXTS = ["A photo of a cat.", "café — 東京 42!", "one two three " * 40]


def captioned(folder, *texts):
    """Writes a picture for each text, with a caption file unless it is None, and returns the folder."""
    for n, text in enumerate(texts):
        write_files(folder, {f"{n}.jpg": JPEG} if text is None else {f"{n}.jpg": JPEG, f"{n}.txt": text})
    return folder


def drawn(folder, epoch_count=1, **rules):
    """Returns the captions that some epochs deliver under these rules."""
    loader = Loader(folder, 8, image_size=4, shuffle=False, captions=Captions(**rules))
    return [row["caption"] for row in valid_rows(epochs(loader, epoch_count))]


def test_dropout_is_flagged_and_changes_nothing_else(folder):
    plain, dropping = (
        valid_rows(epochs(Loader(folder, 11, image_size=4, tokenizer=clip(), captions=Captions(dropout=p)), 20))
        for p in (0, 0.25)
    )
    assert 80 < sum(row["caption_dropped"] for row in dropping) < 140
    for before, after in zip(plain, dropping):
        assert before["image"] == after["image"]
        assert not before["caption_dropped"]
        assert (before == after) != after["caption_dropped"] == (after["caption"] == "")
        assert any(after["attention_mask"][1]) != after["caption_dropped"]


def test_tags_are_shuffled_behind_the_protected_ones(tmp_path):
    found = drawn(captioned(tmp_path, "1girl,solo , a, b,, c,"), 60, shuffle_tags=True, keep_tags=2, trigger="sks")
    assert {caption[:18] for caption in found} == {"sks, 1girl, solo, "}
    assert len(set(found)) == 6
    assert {tuple(sorted(caption[18:].split(", "))) for caption in found} == {("a", "b", "c")}


def test_the_trigger_is_added_once_and_never_to_a_dropped_caption(tmp_path):
    captioned(tmp_path, "a dog", "a sks dog", "two desks", None)
    assert drawn(tmp_path, trigger="sks", missing="empty") == ["sks, a dog", "a sks dog", "sks, two desks", "sks"]
    assert drawn(tmp_path, trigger="sks", dropout=1) == [""] * 3


def test_images_without_captions_are_used_when_asked_and_counted(tmp_path):
    loader = Loader(captioned(tmp_path, "a dog", None, " \n"), 4, shuffle=False, captions=Captions(missing="empty"))
    (batch,) = loader
    assert batch["caption"] == ["a dog", "", ""]
    assert not batch["caption_dropped"].any()
    assert loader.stats.uncaptioned == 2
    assert not loader.skipped
    assert not loader.damaged
    with pytest.raises(DatasetError, match="missing='empty'"):
        Loader(captioned(tmp_path / "bare", None), 1)


def test_the_mask_tells_padding_from_the_token_0(tmp_path):
    (batch,) = Loader(captioned(tmp_path, "!("), 1, tokenizer="simple", text_len=4)
    assert batch["tokens"].tolist() == [[0, 263, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0]]


def test_several_tokenizers_see_the_same_caption(folder):
    tokenizers = {"clip": clip(), "own": DATA / "yttm.model"}
    lengths = {"own": 20, "clip": 6}
    batch = next(iter(Loader(folder, 8, tokenizer=tokenizers, text_len=lengths)))
    for name, tokenizer in tokenizers.items():
        alone = next(iter(Loader(folder, 8, tokenizer=tokenizer, text_len=lengths[name])))
        assert all(torch.equal(batch[entry][name], alone[entry]) for entry in ("tokens", "attention_mask"))


def test_generated_batches_have_the_entries_of_real_ones(folder):
    def shapes(entries):
        return {name: shapes(v) if isinstance(v, dict) else getattr(v, "shape", len(v)) for name, v in entries.items()}

    settings = {"tokenizer": {"a": clip(), "b": DATA / "yttm.model"}, "text_len": {"a": 5, "b": 9}}
    real, generated = (next(iter(Loader(source, 4, **settings))) for source in (folder, GeneratedData()))
    assert shapes(real) == shapes(generated)
    assert generated["tokens"]["b"].max() < 1000 < generated["tokens"]["a"].max()


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda folder: Captions(dropout=10), "from 0 to 1"),
        (lambda folder: Captions(keep_tags=1), "shuffle_tags=True"),
        (lambda folder: Captions(trigger=" "), "word or phrase"),
        (lambda folder: Captions(missing="keep"), "skip, empty"),
        (lambda folder: Loader(folder, 1, tokenizer={}), "at least one"),
        (lambda folder: Loader(folder, 1, tokenizer=clip(), text_len={"a": 1}), "must be one too"),
        (lambda folder: Loader(folder, 1, tokenizer={"a": clip()}, text_len={"b": 1}), "has the names"),
    ],
)
def test_bad_settings(folder, build, words):
    with pytest.raises(SettingError, match=words):
        build(folder)


def from_the_hub(transformers, name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.tooling
@pytest.mark.parametrize(
    "build",
    [
        hugging_face_clip,
        lambda transformers: hugging_face_clip(transformers, padding_side="left", truncation_side="left"),
        lambda transformers: from_the_hub(transformers, "google-t5/t5-small"),
        lambda transformers: from_the_hub(transformers, "google-bert/bert-base-uncased"),
    ],
    ids=["clip", "left", "t5", "bert"],
)
def test_hugging_face_tokenizers_give_their_own_ids_and_masks(tmp_path, build):
    tokenizer = build(pytest.importorskip("transformers"))
    settings = {"image_size": 4, "tokenizer": {"hf": tokenizer, "simple": clip()}, "text_len": 24, "workers": 4}
    loader = Loader(captioned(tmp_path, *TEXTS * 20), 6, captions=Captions(dropout=0.2), **settings)
    for batch in loader:  # the script uses its tokenizer in another way while the workers run
        expected = tokenizer(
            batch["caption"], padding="max_length", truncation=True, max_length=24, return_tensors="pt"
        )
        assert torch.equal(batch["tokens"]["hf"], expected["input_ids"])
        assert torch.equal(batch["attention_mask"]["hf"], expected["attention_mask"])
    assert 10 < loader.stats.truncated <= 20
    assert epochs(pickle.loads(pickle.dumps(loader))) == epochs(loader)
    with pytest.raises(SampleError, match="too long"):
        list(Loader(tmp_path, 6, captions=Captions(truncate=False), **settings))


@pytest.mark.tooling
def test_a_changed_hugging_face_vocabulary_is_refused(folder):
    tokenizer = hugging_face_clip(pytest.importorskip("transformers"))
    assert tokenizer.encode("a photo of a cat") == [49406, 320, 1125, 539, 320, 2368, 49407]
    state = Loader(folder, 2, tokenizer=tokenizer).state_dict()
    tokenizer.add_tokens(["<my-cat>"])
    with pytest.raises(StateError, match="tokenizer was"):
        Loader(folder, 2, tokenizer=tokenizer).load_state_dict(state)


LINE_PARTS = [
    [
        "A fox",
        "A fox",
        "An owl",
        "a fox",
        "édouard",
        "It",
        "Style: ink",
        "- a",
        "2. b",
        "# C",
        "[",
        "Steps: 2, Sampler: a",
    ],
    [
        "",
        " sits on a log in the snow",
        " sits on a log in the snow",
        " sleeps. Soft light falls on pines" + " so far" * 8,
    ],
    ["", "", ".", ".", ".", ":", " the", " of"],
]


@settings(max_examples=500)
@given(st.lists(st.tuples(*map(st.sampled_from, LINE_PARTS)).map("".join), min_size=2, max_size=5))
def test_the_quick_test_of_a_files_lines_agrees_with_the_full_one(lines):
    assert prose.lines_of_files(["\n".join(lines).encode()], None, True) == [prose._joined_if_one(lines)]


FILE_PARTS = [b"a fox", b"A hen.", b" ", b"\t", b"\n", b"\r\n", b"\r", b"\0", b"\x1c", b"\xff", b"\xef\xbb\xbf"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*FILE_PARTS, "é\xa0".encode()]), max_size=8).map(b"".join), st.booleans())
def test_many_files_have_the_lines_that_each_has_alone(file, joins_prose):
    alone = prose.lines_of(try_decoding(file, None), joins_prose)
    assert prose.lines_of_files([None, file, b""], None, joins_prose) == [[], alone, []]
