import pytest
import torch

from loaders import Crop, GeneratedData, Loader, Source, SyntheticData, get_data
from loaders.devices import cuda
from loaders.errors import DeviceError, StorageError
from tests.everything import everything, write_everything
from tests.helpers import assert_resumes_at_every_step, dalle_configs, epochs, npy, write_files, write_pairs


def test_no_gpu_is_an_error(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="no CUDA GPU"):
        Loader(folder, 2, device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float32"])
def test_batches_equal_the_hosts(folder, dtype):
    settings = {"image_size": 32, "dtype": dtype, "tokenizer": "simple", "crop": Crop(flip=0.5)}
    settings["value_range"] = (0, 1) if dtype == "uint8" else (-1, 1)
    loader = Loader(folder, 4, device="cuda", **settings)
    batch = next(iter(loader))
    assert all(batch[name].is_cuda for name in ("image", "tokens", "valid"))
    assert epochs(loader, 2) == epochs(Loader(folder, 4, **settings), 2)


@pytest.mark.cuda
def test_buckets_masks_and_latents_equal_the_hosts(tmp_path):
    data = write_everything(tmp_path)
    assert epochs(everything(data, device="cuda"), 2) == epochs(everything(data), 2)
    write_files(data, {f"latents/{n}.npy": npy(torch.full((4, 2, 2), n / 3).numpy()) for n in range(5)})
    for source in (Source(data, images="b", masks="b"), Source(data, latents="latents")):
        on_gpu, on_host = (Loader(source, 2, device=device) for device in ("cuda", "cpu"))
        assert epochs(on_gpu) == epochs(on_host)


@pytest.mark.cuda
def test_pinned_bytes_cross_the_bus(folder, monkeypatch):
    staged, start = set(), cuda._Copier.start

    def watch(copier, batch):
        staged.add((batch.tensors["image"].dtype, batch.tensors["image"].is_pinned()))
        return start(copier, batch)

    monkeypatch.setattr(cuda._Copier, "start", watch)
    assert {batch["image"].dtype for batch in Loader(folder, 4, device="cuda")} == {torch.float32}
    assert staged == {(torch.uint8, True)}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_slow_consumer_reads_intact_batches(dtype):
    settings = {"source": GeneratedData(640), "batch_size": 16, "dtype": dtype}
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(device="cuda", **settings):
            torch.cuda._sleep(50_000_000)  # the host runs ahead, and frees batches that the GPU has yet to read
            copies.append(batch["image"].clone())
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(copies).cpu(), torch.cat([batch["image"] for batch in Loader(**settings)]))


@pytest.mark.cuda
def test_the_batch_in_flight_is_not_counted_as_delivered(folder):
    loaders = [get_data(dalle_configs(folder, batch_size=7, device="cuda"), None, 8) for _ in range(2)]
    assert_resumes_at_every_step(loaders[0], lambda: loaders[1])


@pytest.mark.cuda
def test_an_error_comes_at_its_own_step(tmp_path):
    loader = Loader(write_pairs(tmp_path, 12), 4, shuffle=False, device="cuda")
    (tmp_path / "009.jpg").unlink()
    with pytest.raises(StorageError):
        list(loader)
    assert loader.state_dict()["step"] == 2


@pytest.mark.cuda
def test_synthetic_data_stays_on_the_gpu():
    first, second = (batch["image"] for batch in Loader(SyntheticData(8), 4, device="cuda"))
    assert first is second and first.is_cuda
