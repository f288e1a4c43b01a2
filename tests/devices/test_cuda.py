"""The CUDA adapter on a real GPU. All but the first skip without one."""

import pytest
import torch

from loaders import Cache, Crop, Encoder, GeneratedData, Loader, Source, SyntheticData, get_data
from loaders.devices import cuda
from loaders.errors import DeviceError, StorageError
from tests.everything import everything, write_everything
from tests.frameworks import FOR_TRAINERS
from tests.helpers import assert_resumes_at_every_step, dalle_configs, epochs, npy, run_python, write_files, write_pairs

_BATCH_BYTES = 16 * 3 * 256 * 256 * 4


def test_no_gpu_is_an_error(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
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
@pytest.mark.parametrize("settings", FOR_TRAINERS)
def test_normalised_padded_whole_and_collated_batches_equal_the_hosts(folder, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    loader = Loader(folder, 4, device="cuda", **settings)
    assert next(iter(loader))["image"][0].is_cuda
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
    assert first is second
    assert first.is_cuda


@pytest.mark.cuda
def test_epochs_and_peeks_strand_no_memory():
    loader, reserved = Loader(GeneratedData(96), 16, device="cuda"), []
    for _ in range(20):
        next(iter(loader))
        assert sum(1 for _ in loader) == 6
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[2] <= 6 * _BATCH_BYTES


@pytest.mark.cuda
def test_a_loop_that_never_reads_a_result_holds_few_batches():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in Loader(GeneratedData(960), 16, device="cuda"):
        torch.cuda._sleep(50_000_000)
    assert torch.cuda.memory_reserved() - before <= 12 * _BATCH_BYTES


@pytest.mark.cuda
def test_worker_processes_start_after_the_gpu_is_in_use(folder):
    assert torch.ones(1, device="cuda").item() == 1
    settings = {"image_size": 32, "tokenizer": "simple", "workers": 2}
    assert epochs(Loader(folder, 4, device="cuda", processes=True, **settings), 2) == epochs(
        Loader(folder, 4, **settings), 2
    )


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_random_encoder_is_seeded_by_its_entry_and_leaves_trainings_numbers_alone(folder, tmp_path, device):
    def sampled(batch):
        mean = batch["image"].cuda()[:, :, ::8, ::8]
        return mean + 1e-4 * torch.randn_like(mean)

    def run(cache, seed):
        torch.cuda.manual_seed(seed)
        cache = Cache(tmp_path / cache, latents=Encoder(sampled, "sampled"))
        return epochs(Loader(folder, 4, image_size=16, device=device, cache=cache)), torch.rand(1, device="cuda").item()

    cold, warm, other = run("a", 1), run("a", 1), run("b", 2)
    assert cold == warm
    assert other[0] == cold[0]
    assert other[1] != cold[1]


_FORKED_RANK = """
import multiprocessing, sys
from loaders import GeneratedData, Loader
loader = Loader(GeneratedData(8), 4, device="cuda")
rank = multiprocessing.get_context("fork").Process(target=lambda: print(next(iter(loader))["image"].device))
rank.start()
rank.join()
sys.exit(rank.exitcode)
"""


@pytest.mark.cuda
def test_ranks_may_be_forked_after_the_loader_is_built():
    done = run_python("-c", _FORKED_RANK)
    assert done.stdout == "cuda:0\n", done.stderr
