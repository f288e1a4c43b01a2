"""`Loader` as a whole: what a batch holds, and which settings it refuses."""

import errno
import gc
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from loaders import Captions, Crop, ErrorBudget, Loader
from loaders.errors import DatasetError, SampleError, SettingError, StorageError
from loaders.running.builder import Builder
from loaders.storage import files as storage
from tests.helpers import clip, epochs, eventually, run_python, take, worker_threads, write_files, write_pairs

RANDOM = {"image_size": 16, "crop": Crop(scale=(0.3, 1), ratio=(0.75, 1.33), flip=0.5)}


def test_a_batch_holds_matching_images_tokens_captions_and_keys(folder):
    loader = Loader(folder, 8, image_size=(24, 32), tokenizer="simple")
    batches = list(loader)
    assert [len(batch["key"]) for batch in batches] == [8, 8, 6]
    assert len(loader) == 3
    assert sorted(key for batch in batches for key in batch["key"]) == [f"{n:03d}.jpg" for n in range(22)]
    for batch in batches:
        assert batch["image"].dtype == torch.float32
        assert batch["image"].is_contiguous()
        assert batch["valid"].all()
        assert torch.equal(batch["tokens"], clip().tokenize(batch["caption"], 77))
        for image, caption, key in zip(batch["image"], batch["caption"], batch["key"]):
            assert caption.endswith(f" {int(key[:3])}")
            with Image.open(folder / key) as source:
                height = source.width * 3 // 4
                top = (48 - height) // 2
                expected = source.crop((0, top, source.width, top + height)).resize((32, 24), Image.Resampling.BILINEAR)
            assert np.abs(image.permute(1, 2, 0).numpy() * 255 - expected).max() < 3.01
    assert loader.stats.samples == 22
    assert min(loader.stats.read, loader.stats.decode, loader.stats.resize, loader.stats.tokenize) > 0


@pytest.mark.parametrize("dtype", ["float32", "float16", torch.bfloat16])
@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1)])
def test_floats_are_the_bytes_scaled(folder, dtype, low, high):
    as_bytes = next(iter(Loader(folder, 4, image_size=16, dtype="uint8")))["image"]
    floats = next(iter(Loader(folder, 4, image_size=16, dtype=dtype, value_range=(low, high))))["image"]
    assert str(dtype) in str(floats.dtype)
    assert torch.equal(floats, (as_bytes / 255 * (high - low) + low).to(floats.dtype))


def test_flips(folder):
    plain, mixed = (next(iter(Loader(folder, 22, image_size=16, crop=Crop(flip=p))))["image"] for p in (0, 0.5))
    flipped = [torch.equal(a.flip(2), b) for a, b in zip(plain, mixed)]
    assert flipped == [not torch.equal(a, b) for a, b in zip(plain, mixed)]
    assert 4 < sum(flipped) < 18


def test_the_same_bytes_at_any_worker_count(tmp_path):
    write_pairs(tmp_path, 22, damaged={3, 4})
    runs = [epochs(Loader(tmp_path, 5, tokenizer=clip(), workers=n, **RANDOM), 2) for n in (0, 1, 2, 7)]
    assert runs[1:] == runs[:-1]
    assert runs[0] != epochs(Loader(tmp_path, 5, tokenizer=clip(), seed=1, **RANDOM), 2)


@pytest.mark.parametrize("world_size", [2, 3, 6])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_same_steps_at_any_world_size(tmp_path, world_size, drop_last):
    write_pairs(tmp_path, 20, damaged={3, 4})
    settings = {"drop_last": drop_last, **RANDOM}
    ranks = [
        epochs(Loader(tmp_path, 6 // world_size, rank=rank, world_size=world_size, **settings), 2)
        for rank in range(world_size)
    ]
    assert {len(step) for steps in ranks for step in steps} == {6 // world_size}
    assert len({len(steps) for steps in ranks}) == 1
    joined = [[row for part in parts for row in part if row["valid"]] for parts in zip(*ranks)]
    assert joined == epochs(Loader(tmp_path, 6, **settings), 2)


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")])
def test_ranks_come_from_the_launcher_even_after_construction(folder, monkeypatch, names):
    loader = Loader(folder, 3, **RANDOM)
    for name, value in zip(names, "12"):
        monkeypatch.setenv(name, value)
    assert epochs(loader) == epochs(Loader(folder, 3, rank=1, world_size=2, **RANDOM))
    assert len(Loader(folder, 3, world_size=1)) == 8


def test_damage_changes_only_its_own_slots(tmp_path, folder, caplog):
    write_files(write_pairs(tmp_path, 22, damaged={3}), {"009.txt": " \n", "015.jpg": ""})
    loader = Loader(tmp_path, 4, **RANDOM)
    clean, mended = (sum(epochs(source, 2), []) for source in (Loader(folder, 4, **RANDOM), loader))
    bad = {"003.jpg", "009.jpg", "015.jpg"}
    for before, after in zip(clean, mended):
        key, caption = after["key"], after["caption"]
        assert key not in bad
        assert caption.endswith(f" {int(key[:3])}")
        assert (before == after) == (before["key"] not in bad)
    assert loader.damaged.keys() == bad
    assert "009.txt: the caption is empty" in loader.damaged["009.jpg"]
    assert loader.stats.replaced == 6
    assert caplog.text.count("003.jpg") == 1


def test_one_good_sample_is_enough_and_none_is_an_error(tmp_path):
    write_pairs(tmp_path, 12, damaged=range(11))
    assert next(iter(Loader(tmp_path, 12, image_size=8, errors=ErrorBudget(share=1))))["key"] == ["011.jpg"] * 12
    with pytest.raises(DatasetError, match=r"12 samples in a row are damaged, starting with .*\d.jpg"):
        next(iter(Loader(write_pairs(tmp_path, 12, damaged=range(12)), 12)))


def test_a_passing_storage_failure_is_retried(folder, monkeypatch, no_kernel):
    expected, read, failed = epochs(Loader(folder, 4, **RANDOM)), storage._read, set()

    def flaky(path, limit):
        if path not in failed:
            failed.add(path)
            raise OSError(errno.EIO, "Input/output error")
        return read(path, limit)

    monkeypatch.setattr(storage, "_read", flaky)
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0, 0))
    assert epochs(Loader(folder, 4, **RANDOM)) == expected
    assert len(failed) == 44


def test_a_lasting_storage_failure_is_raised_at_its_step(tmp_path):
    loader = Loader(write_pairs(tmp_path, 12), 4, image_size=8, shuffle=False)
    (tmp_path / "009.jpg").unlink()
    with pytest.raises(StorageError, match="009.jpg after 4 tries: No such file"):
        list(loader)
    assert loader.state_dict()["step"] == 2
    assert not loader.damaged
    assert not worker_threads()


def test_long_captions_are_counted_or_refused(folder):
    loader = Loader(folder, 22, image_size=8, tokenizer=clip(), text_len=3)
    assert torch.equal((batch := next(iter(loader)))["tokens"], clip().tokenize(batch["caption"], 3, True))
    assert loader.stats.truncated == 12
    with pytest.raises(SampleError, match=r"010.txt: .* too long"):
        list(Loader(folder, 22, tokenizer=clip(), text_len=3, shuffle=False, captions=Captions(truncate=False)))


def test_a_users_tokenizer_keeps_its_padding_and_end_token(folder):
    class Lengths:
        pad_token_id, eos_token_id = 99, 50

        def encode(self, text):
            return [*map(len, text.split()), 50]

    settings = {"image_size": 8, "shuffle": False, "tokenizer": Lengths(), "captions": Captions("first")}
    for text_len, expected in {6: [1, 5, 1, 50, 99, 99], 3: [1, 5, 50]}.items():
        assert next(iter(Loader(folder, 1, text_len=text_len, **settings)))["tokens"].tolist() == [expected]


def test_batches_and_views_of_them_are_never_overwritten(folder):
    expected = [batch["image"][1:].clone() for batch in Loader(folder, 2, **RANDOM)]
    views = [batch["image"][1:].numpy() for batch in Loader(folder, 2, **RANDOM)]
    assert np.array_equal(np.stack(views), torch.stack(expected).numpy())


def test_prefetch_is_bounded(tmp_path, monkeypatch):
    prepared, empty = [], Builder.empty
    monkeypatch.setattr(Builder, "empty", lambda *a: (prepared.append(1), empty(*a))[1])
    for taken, _ in enumerate(itertools.islice(Loader(write_pairs(tmp_path, 80), 8, image_size=8, workers=2), 5), 1):
        assert len(prepared) == taken + 2


def test_threads_end_with_their_iterator(folder):
    gc.collect()
    loader = Loader(folder, 2, image_size=8, workers=3)
    batches = iter(loader)
    assert not worker_threads()
    next(batches)
    assert len(worker_threads()) == 3
    del batches
    assert not worker_threads()
    list(loader)
    assert eventually(lambda: not worker_threads(), 20)  # once they have begun the next epoch
    list(loader)
    del loader
    assert not worker_threads()


def test_works_in_inference_mode(folder):
    with torch.inference_mode():
        inside = take(Loader(folder, 4, dtype="float16", **RANDOM), 2)
    assert inside == take(Loader(folder, 4, dtype="float16", **RANDOM), 2)


def test_process_wide_settings_stay_and_exit_is_clean(folder):
    script = f"""
import random, threading, numpy, torch
from PIL import Image, ImageFile
torch.set_num_threads(3)
def settings():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start(); thread.join()
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return seen, torch.get_num_threads(), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, generators
before, in_workers = settings(), set()
from loaders.parallel import cpus
from loaders import Loader
def transform(image):
    in_workers.add(torch.get_num_threads())
    return image.rotate(torch.rand(1).item())
unfinished = iter(Loader({str(folder)!r}, 4, image_size=1024, transform=transform, workers=2))
next(unfinished)
print(settings() == before, in_workers)
"""
    done = run_python("-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True {1}\n", "")


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1, not 0"),
        ({"batch_size": 23, "drop_last": True}, "takes 23 samples .* has 22"),
        ({"image_size": (1, 2, 3)}, "image_size"),
        ({"dtype": "flaot32"}, "did you mean 'float32'"),
        ({"dtype": "uint8", "value_range": (-1, 1)}, "needs a float dtype"),
        ({"device": "gpu"}, "device must be"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"seed": -1}, "seed"),
        ({"crop": "random"}, "loaders.Crop"),
        ({"tokenizer": 5}, "tokenizer must be"),
    ],
)
def test_bad_settings_are_refused_early(folder, settings, words):
    with pytest.raises(SettingError, match=words):
        Loader(folder, **{"batch_size": 2, **settings})


@pytest.mark.parametrize("settings", [{"scale": (1, 0.5)}, {"scale": (0.5, 2)}, {"ratio": (0.5, 2)}, {"flip": True}])
def test_bad_crops_are_refused(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        Crop(**settings)


@pytest.mark.parametrize("no, yes", [("false", "true"), (" No", "ON"), ("0", "1"), (0, 1), (None, np.True_)])
def test_a_switch_means_what_it_says(folder, no, yes):
    for given, value in ((no, False), (yes, True)):
        loader = Loader(folder, 4, image_size=4, shuffle=given, drop_last=given, captions=Captions(truncate=given))
        expected = Loader(folder, 4, image_size=4, shuffle=value, drop_last=value)
        assert loader.state_dict() == expected.state_dict()
        assert epochs(loader) == epochs(expected)
        assert Captions(truncate=given).truncate is value
    with pytest.raises(SettingError, match="shuffle must be true or false, not 'sometimes'"):
        Loader(folder, 4, shuffle="sometimes")
