"""Entries that are padded to the batch's longest row: tokens, stored sequences, and an encoder's lists."""

import shutil

import numpy as np
import pytest
import torch

from loaders import Cache, Captions, Encoder, GeneratedData, Loader, Packs, Source
from loaders.errors import CacheError, SampleError, SettingError, StateError
from tests.helpers import (
    DATA,
    assert_resumes_at_every_step,
    encoded,
    epochs,
    hugging_face_clip,
    npy,
    picture,
    write_files,
)

JPEG = encoded(picture(16, 16))
RECORDS = [{"image": JPEG, "caption": " ".join(["a"] * (1 + n * 5 % 12)), "id": n} for n in range(12)]


def make(batch_size=3, source=RECORDS, **settings):
    return Loader(source, batch_size, **{"image_size": 16, "workers": 2, **settings})


def unpadded(tensor, mask):
    return [row[own.bool()] for row, own in zip(tensor, mask)]


@pytest.mark.parametrize("processes", [False, True])
def test_tokens_follow_the_longest_caption(processes):
    settings = {"tokenizer": {"own": "clip", "fixed": "clip"}, "text_len": {"own": "longest"}}
    widths = set()
    for batch in make(processes=processes, captions=Captions(dropout=0.2), **settings):
        width = 2 + max(len(caption.split()) for caption in batch["caption"])
        for kind in ("tokens", "attention_mask"):
            assert batch[kind]["own"].equal(batch[kind]["fixed"][:, :width])
        widths.add(width)
    assert len(widths) > 1


def test_longest_cuts_only_at_the_tokenizers_limit():
    source = [{"image": JPEG, "caption": "a " * 600}]
    assert next(iter(make(1, source, tokenizer="simple", text_len="longest")))["tokens"].shape == (1, 600)
    loader = make(1, source, tokenizer="clip", text_len="longest")
    assert next(iter(loader))["tokens"][0, 76:].tolist() == [49407]
    assert loader.stats.truncated == 1


@pytest.mark.tooling
@pytest.mark.parametrize("side", ["left", "right"])
def test_longest_is_hugging_faces_own(side):
    tokenizer = hugging_face_clip(pytest.importorskip("transformers"), padding_side=side, model_max_length=32768)
    for batch in make(tokenizer=tokenizer, text_len="longest"):
        theirs = tokenizer(batch["caption"], padding="longest", return_tensors="pt")
        assert batch["tokens"].equal(theirs["input_ids"])
        assert batch["attention_mask"].equal(theirs["attention_mask"])


def test_longest_is_refused_where_shapes_are_fixed(poptorch, tmp_path):
    with pytest.raises(SettingError, match="an IPU compiles for one shape, so 'tokens'"):
        make(tokenizer="simple", text_len="longest", device="ipu")
    with pytest.raises(SettingError, match="generated data has one shape"):
        Loader(GeneratedData(), 1, text_len="longest")
    with pytest.raises(SettingError, match='a whole number or "longest"'):
        make(tokenizer="simple", text_len="max")
    with pytest.raises(CacheError, match="an IPU compiles for one shape"):
        next(iter(make(device="ipu", cache=Cache(tmp_path, embeddings=Encoder(letters, "letters")))))
    with pytest.raises(StateError, match="text_len was"):
        make(tokenizer="simple", text_len="longest").load_state_dict(make(tokenizer="simple").state_dict())


def write_stored(folder, lengths, side=4):
    files = {}
    for n, length in enumerate(lengths):
        files[f"vae/{n}.npy"] = npy(np.full((2, side, 4), length, "f"))
        files[f"text/{n}.npy"] = npy(np.full((length, 3), length, "f"))
        files[f"ones/{n}.npy"] = npy(np.ones(length, int))
    return write_files(folder, files)


def assert_padded(batch):
    lengths = batch["latent"][:, 0, 0, 0].int().tolist()
    assert batch["text"].shape == (len(lengths), max(lengths), 3)
    assert [row.tolist() for row in unpadded(batch["text"], batch["text_mask"])] == [[[n] * 3] * n for n in lengths]
    assert not batch["text"][batch["text_mask"] == 0].any()


def test_stored_sequences_split_no_bucket_even_across_sources(tmp_path):
    entries = {"latent": "vae", "text": "text"}
    folders = [write_stored(tmp_path / "a", [2] * 4), write_stored(tmp_path / "b", [5] * 4)]
    loader = Loader([Source(folder, latents=entries) for folder in folders], 4, dtype="bfloat16")
    assert len(loader) == 2
    assert loader.buckets == {(2, 4, 4): 8}
    for batch in loader:
        assert_padded(batch)
    folders.append(write_stored(tmp_path / "c", [1, 2, 3, 4], side=6))
    loader = Loader([Source(folder, latents=entries) for folder in folders], 4, buckets=True)
    assert loader.buckets == {(2, 4, 4): 8, (2, 6, 4): 4}
    for batch in loader:
        assert_padded(batch)


def test_sequences_whose_length_follows_the_bucket_are_not_padded(tmp_path):
    folders = [write_stored(tmp_path / str(side), [side] * 2, side) for side in (2, 3)]
    loader = Loader([Source(each, latents={"latent": "vae", "text": "text"}) for each in folders], 2, buckets=True)
    assert sorted((batch["text"].shape[1], "text_mask" in batch) for batch in loader) == [(2, False), (3, False)]


def test_a_stored_mask_takes_the_place_of_the_made_one_and_packs_may_mix_lengths(tmp_path):
    source = Source(write_stored(tmp_path, [1, 4, 2]), latents={"latent": "vae", "text": "text", "text_mask": "ones"})
    (batch,) = Loader(source, 1, packs=Packs(batches=[[0, 1, 2]]))
    assert_padded(batch)


def test_beside_pictures_sequences_are_a_list_unless_longest_is_asked_for():
    records = [{**record, "t5": np.ones((1 + record["id"], 2), "f")} for record in RECORDS[:3]]
    source = Source(records, images="image", latents={"t5": "t5"})
    (listed,), (padded,) = (make(3, source, shuffle=False, text_len=length) for length in (None, "longest"))
    assert [len(row) for row in listed["t5"]] == padded["t5_mask"].sum(1).tolist() == [1, 2, 3]
    assert padded["t5"].shape == (3, 3, 2)


def letters(batch):
    """Changing this would spoil the stored sample."""
    captions = batch["caption"]
    return {
        "states": [torch.arange(3.0 * len(text)).view(-1, 3).bfloat16() for text in captions],
        "ids": [torch.arange(len(text.split()), dtype=torch.int32) for text in captions],
        "pooled": torch.tensor([len(text) for text in captions]),
    }


def assert_holds_letters(batch):
    expected = letters(batch)
    assert batch["pooled"].equal(expected["pooled"])
    for name in ("states", "ids"):
        found = unpadded(batch[name], batch[f"{name}_mask"])
        assert all(map(torch.equal, found, expected[name]))
        assert batch[name].dtype == expected[name][0].dtype
        assert batch[name].shape[1] == max(map(len, found))
        assert not batch[name][batch[f"{name}_mask"] == 0].any()


def cached(folder, function=letters, **settings):
    cache = Cache(folder, embeddings=Encoder(function, "letters"), pixels=False)
    return make(cache=cache, **{"captions": Captions(dropout=0.3), **settings})


@pytest.mark.parametrize("processes", [False, True])
def test_an_encoders_lists_are_padded_whether_they_were_stored_or_not(tmp_path, routines, processes):
    made = epochs(cached(tmp_path, processes=processes), 2)
    assert made == epochs(cached(tmp_path, None, processes=processes), 2)
    assert any(not row["caption"] for step in made for row in step), "one has no length at all"
    for batch in cached(tmp_path):
        assert_holds_letters(batch)


def test_lists_resume_and_a_damaged_entry_is_made_again(tmp_path):
    assert_resumes_at_every_step(cached(tmp_path), lambda: cached(tmp_path, workers=0), 2)
    (data,) = tmp_path.glob("*.data")
    data.write_bytes(data.read_bytes()[:8192] + bytes(data.stat().st_size - 8192))
    loader = cached(tmp_path)
    for batch in loader:
        assert_holds_letters(batch)
    assert loader.stats.kept


def test_the_stored_sample_of_lists_opens(tmp_path):
    loader = cached(shutil.copytree(DATA / "cache-v2-ragged", tmp_path / "cache"), None, source=RECORDS[:3])
    (batch,) = loader
    assert_holds_letters(batch)


def test_lists_are_stored_without_their_padding(tmp_path):
    def encode(batch):
        return [torch.ones(len(text.split()), 512, dtype=torch.float16) for text in batch["caption"]]

    records = [{"image": JPEG, "caption": "a " * n + str(n)} for n in range(64)]
    cached(tmp_path, encode, source=records, batch_size=8).prepare()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.05 * sum(range(1, 65)) * 1024


def test_an_encoder_of_longest_tokens_gets_them_padded_and_stores_each_caption_once(tmp_path):
    def encode(batch):
        return unpadded(batch["tokens"], batch["attention_mask"])

    settings = {"tokenizer": "clip", "text_len": "longest"}
    assert cached(tmp_path, encode, **settings).prepare().made == 13
    for batch in cached(tmp_path, None, batch_size=5, **settings):
        assert batch["embedding"].equal(batch["tokens"])
        assert batch["embedding_mask"].equal(batch["attention_mask"])


@pytest.mark.parametrize(
    "function, kind, words",
    [
        (lambda batch: batch["tokens"], CacheError, "depends on the other captions .* cut to its own length"),
        (lambda batch: list(batch["tokens"]), CacheError, "depends on the other captions"),
        (lambda batch: batch["tokens"].float().mean(1), CacheError, "depends on the other captions"),
        (lambda batch: [torch.ones(2, len(text)) for text in batch["caption"]], CacheError, "only in their first"),
        (lambda batch: [torch.ones(()) for _ in batch["caption"]], CacheError, "must return a tensor"),
        (lambda batch: [torch.ones(2)] * 7, CacheError, "must return a tensor"),
        (
            lambda batch: [torch.ones(1) / ("photo" in text) for text in batch["caption"]],
            SampleError,
            "the caption 'a.*' of .* NaN or infinity",
        ),
    ],
)
def test_results_that_cannot_be_kept_are_refused(tmp_path, function, kind, words):
    with pytest.raises(kind, match=words):
        epochs(cached(tmp_path, function, tokenizer="clip", text_len="longest", captions=None))


def test_a_list_of_another_length_is_a_changed_encoder(tmp_path):
    cached(tmp_path, lambda batch: [torch.ones(len(text)) for text in batch["caption"]]).prepare()
    with pytest.raises(CacheError, match="gives other results"):
        epochs(cached(tmp_path, lambda batch: [torch.ones(min(7, len(text))) for text in batch["caption"]]))
