"""Generated and synthetic data."""

import pytest
import torch

from loaders import GeneratedData, Loader, SyntheticData, TextImageDataset, get_data
from loaders.devices.cpu import HostDevice
from loaders.fields.generated import Generated
from tests.helpers import DATA, assert_resumes_at_every_step, dalle_configs, epochs, worker_threads


@pytest.mark.parametrize("kind", [GeneratedData, SyntheticData])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float32"])
def test_size_dtype_length_and_vocabulary_are_followed(kind, dtype):
    batch = next(iter(Loader(kind(vocab_size=7), 16, image_size=(20, 31), dtype=dtype, text_len=9)))
    image = batch["image"]
    tokens = batch["tokens"]
    assert (image.shape, image.dtype, tokens.shape) == ((16, 3, 20, 31), getattr(torch, dtype), (16, 9))
    assert (image.min(), image.max()) == (0, 255 if dtype == "uint8" else 1)
    assert tokens.unique().tolist() == list(range(7))
    assert all(key.startswith(kind.label) for key in batch["key"])


def test_generated_samples_differ_and_keep_the_promises():
    def make(batch_size=4, **settings):
        return Loader(GeneratedData(12, 100), batch_size, image_size=8, **settings)

    whole = epochs(make(workers=0), 2)
    assert len({row["image"] for step in whole for row in step}) == 24
    first, second = (epochs(make(2, rank=rank, world_size=2), 2) for rank in range(2))
    assert [left + right for left, right in zip(first, second)] == whole
    assert_resumes_at_every_step(make(), lambda: make(workers=3))


def test_synthetic_data_is_made_once(monkeypatch):
    made = []
    fill = Generated.fill

    def counted_fill(*arguments):
        made.append(1)
        return fill(*arguments)

    monkeypatch.setattr(Generated, "fill", counted_fill)
    loader = Loader(SyntheticData(40), 4, image_size=8)
    assert len({(id(batch["image"]), len(worker_threads())) for _ in range(2) for batch in loader}) == 1
    assert len(made) == 1
    assert loader.stats.samples == 80
    assert loader.epoch == 2


@pytest.mark.parametrize("mode", ["generated_data", "synthetic_data"])
@pytest.mark.parametrize("bpe_path, vocab_size", [(None, 49408), (DATA / "yttm.model", 1000)])
def test_get_data_needs_no_files(mode, bpe_path, vocab_size):
    loader = get_data(dalle_configs(None, batch_size=100, bpe_path=bpe_path, **{mode: True}), None, 12)
    text, images = next(iter(loader))
    assert len(loader) == 1200
    assert images.shape == (100, 3, 12, 12)
    assert 0.9 * vocab_size < text.max() < vocab_size


def test_the_dataset_follows_its_size_with_the_default_dtype():
    dataset = TextImageDataset(None, image_size=12, not_real_data=True)
    assert len(dataset) == 120_000
    assert (dataset[0][1].shape, dataset[0][1].dtype) == ((3, 12, 12), torch.float32)


def test_one_device_serves_several_loaders():
    device = HostDevice()
    loaders = [Loader(SyntheticData(40), rows, image_size=side, device=device) for rows, side in ((4, 8), (2, 16))]
    assert [next(iter(loader))["image"].shape for loader in loaders] == [(4, 3, 8, 8), (2, 3, 16, 16)]
