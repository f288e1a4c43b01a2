"""Stored latents as a source."""

import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from loaders import Crop, Loader, Packs, Source
from loaders.errors import DatasetError, SettingError
from tests.helpers import LENIENT, assert_resumes_at_every_step, clip, epochs, json_lines, npy, write_files


def latent(n, shape=(4, 6, 8)):
    return np.random.RandomState(n).randn(*shape).astype(np.float32)


def write_latents(folder, count):
    for n in range(count):
        stored = {"latent_tensor": torch.from_numpy(latent(n, (1, 2, 3, 3))).bfloat16(), "version": torch.zeros(0)}
        write_files(folder, {f"v1/{n}.npy": npy(latent(n)), f"xl/{n}.safetensors": safetensors.torch.save(stored)})
    return folder


def make(folder, batch_size=4, preload=False, **settings):
    return Loader(Source(folder, latents=["v1", "xl"], preload=preload), batch_size, **settings)


def test_npy_and_safetensors_files_line_up(tmp_path):
    loader = make(write_files(write_latents(tmp_path, 6), {"v1/lone.npy": npy(latent(0))}))
    batches = list(loader)
    assert [len(batch["key"]) for batch in batches] == [4, 2]
    assert loader.skipped[0].path == "v1/lone.npy"
    for batch in batches:
        for key, v1, xl in zip(batch["key"], batch["v1"], batch["xl"]):
            assert np.array_equal(v1, latent(int(key[3])))
            assert xl.dtype == torch.float32
            assert torch.equal(xl, torch.from_numpy(latent(int(key[3]), (2, 3, 3))).bfloat16().float())


@pytest.mark.parametrize(
    "stored, expected",
    [
        (np.asfortranarray(latent(0)), latent(0)),
        (latent(0).astype(">f8"), latent(0)),
        (latent(0)[None], latent(0)),
        (latent(0)[:1], latent(0)[:1]),
        (np.array([1, 40_000], np.uint16), np.array([1, 40_000], np.int64)),
    ],
)
def test_stored_forms(tmp_path, stored, expected):
    (batch,) = Loader(Source(write_files(tmp_path, {"a.npy": npy(stored)}), latents="."), 1)
    assert np.array_equal(batch["latent"][0], expected)
    assert batch["latent"].numpy().dtype == expected.dtype


def test_names_choose_among_a_files_tensors(tmp_path):
    write_files(tmp_path, {"a.safetensors": safetensors.torch.save({"mean": torch.ones(2), "std": torch.zeros(3)})})
    (batch,) = Loader(Source(tmp_path, latents={"std": ".", "mean": "."}), 1)
    assert batch["mean"].tolist() == [[1, 1]]
    assert batch["std"].tolist() == [[0, 0, 0]]
    with pytest.raises(DatasetError, match=r"a.safetensors: .*\['mean', 'std'\], and none is named 'latent'"):
        Loader(Source(tmp_path, latents="."), 1)


def test_captions_come_from_files_or_a_manifest(tmp_path):
    record = {"v1": "v1/0.npy", "xl": "xl/0.safetensors", "caption": "a cat"}
    write_files(write_latents(tmp_path, 2), {"xl/0.txt": "a cat", "set.jsonl": json_lines(record)})
    for path in (tmp_path, tmp_path / "set.jsonl"):
        (batch,) = make(path, tokenizer=clip(), text_len=2)
        assert batch["key"] == ["v1/0.npy"]
        assert batch["tokens"].tolist() == [[320, 2368]]


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize(
    "content, dtype, cause",
    [
        (npy(latent(1) * np.nan), "float32", "holds 192 NaN and 0 infinite"),
        (npy(np.where(latent(1) == latent(1).max(), np.inf, latent(1))), "float32", "0 NaN and 1 infinite"),
        (npy(latent(1) * 1e6), "float16", "infinite values as torch.float16"),
        (npy(latent(1))[:-4], "float32", "is cut off"),
    ],
    ids=["nan", "infinity", "overflow", "cut"],
)
def test_bad_values_are_named_and_never_delivered(tmp_path, preload, content, dtype, cause):
    loader = make(write_files(write_latents(tmp_path, 4), {"v1/1.npy": content}), preload=preload, dtype=dtype)
    (batch,) = loader
    assert batch["v1"].isfinite().all()
    assert len(batch["key"]) == 4
    assert "v1/1.npy" not in batch["key"]
    assert cause in loader.damaged["v1/1.npy"]


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    files = {"v1/0.npy": npy(np.array([Marker()]), allow_pickle=True), "xl/1.safetensors": "junk", "v1/2.npy": ""}
    reasons = dict(make(write_files(write_latents(tmp_path, 4), files), errors=LENIENT).skipped)
    assert reasons.keys() == files.keys()
    assert "holds object values" in reasons["v1/0.npy"]
    assert not (tmp_path / "unpickled").exists()


def test_preloading_gives_the_same_batches_with_no_further_reads(tmp_path):
    write_files(write_latents(tmp_path / "set", 9), {"v1/3.npy": npy(latent(3) * np.nan)})
    assert_resumes_at_every_step(make(tmp_path / "set"), lambda: make(tmp_path / "set", preload=True), 2)
    expected, loader = epochs(make(tmp_path / "set"), 2), make(tmp_path / "set", preload=True)
    shutil.rmtree(tmp_path / "set")
    next(iter(loader))["v1"].zero_()
    assert epochs(loader, 2) == expected


def test_shapes_must_agree_unless_they_are_bucketed(tmp_path):
    write_files(write_latents(tmp_path, 6), {f"v1/{n}.npy": npy(latent(n, (4, 4, 4))) for n in range(4)})
    with pytest.raises(DatasetError, match=r"v1/0.npy, \(4, 4, 4\).* and .*v1/4.npy, \(4, 6, 8\).*buckets=True"):
        make(tmp_path)
    loader = make(tmp_path, 1, buckets=True, packs=Packs(tokens=16, patch=2))
    assert loader.buckets == {(4, 4, 4): 4, (4, 6, 8): 2}
    assert sorted(batch["v1"].shape for batch in loader) == [(1, 4, 6, 8), (1, 4, 6, 8), (4, 4, 4, 4)]
    with pytest.raises(DatasetError, match="v1/0.npy and v1/5.npy in one batch"):
        make(tmp_path, buckets=True, packs=Packs([[0, 5]]))


def test_a_file_that_changes_shape_is_not_broadcast(tmp_path):
    loader = make(write_latents(tmp_path, 2))
    write_files(tmp_path, {"v1/0.npy": npy(latent(0, (1, 6, 8)))})
    assert next(iter(loader))["key"] == ["v1/1.npy"] * 2
    assert "has changed" in loader.damaged["v1/0.npy"]


def test_without_safetensors_the_extra_is_named(tmp_path, monkeypatch):
    write_latents(tmp_path, 1)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(DatasetError, match="0.safetensors needs the 'safetensors' extra"):
        make(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"crop": Crop(flip=0.5)}, {"dtype": "uint8"}, {"value_range": (-1, 1)}, {"buckets": [(8, 8)]}]
)
def test_settings_for_pixels_are_refused(settings):
    with pytest.raises(SettingError, match=f"{next(iter(settings))}.* cannot apply"):
        make("unread", **settings)


def test_a_race_in_pythons_parser_is_no_damage(tmp_path, monkeypatch):
    unbroken = epochs(make(write_latents(tmp_path, 4)))
    read, failures = np.lib.format.read_magic, [SystemError("AST constructor recursion depth mismatch")]

    def racing(stream):
        if failures:
            raise failures.pop()
        return read(stream)

    loader = make(tmp_path)
    monkeypatch.setattr(np.lib.format, "read_magic", racing)
    assert epochs(loader) == unbroken
    assert not failures
