"""The CUDA adapter against tests/gpu_model.py. Each safeguard is removed in turn, to show that the model notices."""

import inspect
import json
import threading

import pytest
import torch

from loaders import GeneratedData, Loader
from loaders.cli.main import main
from loaders.devices import cuda
from loaders.errors import StorageError
from loaders.running.repeatability import Repeatability
from tests.frameworks import FOR_TRAINERS
from tests.gpu_model import Gpus, Race, Stream
from tests.helpers import epochs, eventually, rows, write_files, write_pairs

pytestmark = pytest.mark.slow

SIZE, BATCH_BYTES = 16, 4 * 3 * 16 * 16 * 4


@pytest.fixture
def gpus(monkeypatch):
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)
    cuda._side_stream.cache_clear()
    yield Gpus(monkeypatch)
    cuda._side_stream.cache_clear()


def train(gpus, device, workers=2):
    """Never waits for the GPU. Before each epoch it peeks, and after each it changes its own stream."""
    settings = {"source": GeneratedData(80), "batch_size": 4, "image_size": SIZE, "workers": workers}
    loader, seen = Loader(device=device, **settings), []
    for _ in range(12):
        next(iter(loader))
        for batch in loader:
            seen.append(rows({name: gpus.read(each) for name, each in batch.items() if torch.is_tensor(each)}))
        earlier, gpus.streams[3] = gpus.streams[3].record_event(), Stream(gpus, 3)
        gpus.streams[3].wait_event(earlier)
    on_host = Loader(**settings)
    assert seen == [rows({name: batch[name] for name in seen[0][0]}) for _ in range(12) for batch in on_host]
    assert gpus.reserved() < 10 * BATCH_BYTES, "memory piles up"
    assert gpus.contexts == {3}, "another GPU was opened"


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_whole_in_bounded_memory_and_touch_only_their_gpu(gpus, workers):
    train(gpus, "cuda:3", workers)


@pytest.mark.parametrize(
    "safeguard, instead, fault",
    [
        ("stream.wait_event(ready)", "pass", "read before its copy had finished"),
        ("tensor.record_stream(stream)", "pass", "reused while queued work still reads it"),
        ("copier.wait_for_earlier_steps()", "pass", "memory piles up"),
        ("@functools.lru_cache(maxsize=None)", "", "memory piles up"),
        ("torch.cuda.device(self._device), torch.cuda.stream", "torch.cuda.stream", "another GPU was opened"),
    ],
)
def test_the_model_notices_a_broken_adapter(gpus, safeguard, instead, fault):
    source, broken = inspect.getsource(cuda), {}
    assert source.count(safeguard) == 1
    exec(source.replace(safeguard, instead), broken)
    with pytest.raises((Race, AssertionError), match=fault):
        train(gpus, broken["CudaDevice"](3), workers=0)


def test_a_ready_batch_does_not_wait_for_the_next_and_a_ready_next_one_is_copied_early(gpus, folder, monkeypatch):
    monkeypatch.setattr(Repeatability, "check", lambda *_: None)  # Its extra calls would wait at the gate.
    gate = threading.Semaphore(2)
    done = []

    def held_up(image):
        assert gate.acquire(timeout=90)
        done.append(1)
        return image

    def copies():
        return sum(block.in_use and block.nbytes == 2 * 3 * 8 * 8 * 4 for block in gpus.blocks)

    batches = iter(Loader(folder, 2, image_size=8, device="cuda", workers=1, transform=held_up))
    held = [next(batches)]
    assert (len(done), copies()) == (2, 1)
    for _ in range(100):
        gate.release()
    while copies() == len(held):
        assert eventually(lambda: len(done) >= min(22, 2 * len(held) + 4))
        held.append(next(batches))
    assert copies() == len(held) + 1


def test_an_error_comes_at_its_own_step(gpus, tmp_path):
    loader = Loader(write_pairs(tmp_path, 12), 4, shuffle=False, device="cuda")
    (tmp_path / "009.jpg").unlink()
    with pytest.raises(StorageError):
        list(loader)
    assert loader.state_dict()["step"] == 2


def test_a_file_that_changes_between_epochs_is_not_copied_early(gpus, tmp_path):
    settings = {"batch_size": 4, "image_size": SIZE, "shuffle": False, "workers": 2}
    loader = Loader(write_pairs(tmp_path, 22), device="cuda", **settings)
    assert epochs(loader, 2) == epochs(Loader(tmp_path, **settings), 2)
    assert loader._cursor._running_on
    write_files(tmp_path, {"000.txt": "edited"})
    assert next(iter(loader))["caption"][0] == "edited"


@pytest.mark.parametrize("local_rank, current, warnings", [("2", 0, 1), ("2", 2, 0), ("0", 0, 0), ("4", 0, 0)])
def test_a_rank_that_would_use_gpu_0_by_oversight_is_told_once(
    gpus, monkeypatch, caplog, local_rank, current, warnings
):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    loader = Loader(GeneratedData(8), 4, image_size=SIZE, device="cuda")
    gpus.current = current
    for _ in range(2):
        next(iter(loader))
    assert caplog.text.count("torch.cuda.set_device(2)") == warnings
    assert gpus.contexts == {current}


def test_prepare_encodes_on_each_ranks_own_gpu(gpus, folder, tmp_path, monkeypatch, capsys):
    script = f"""
from loaders import Cache, Encoder, Loader
def make():
    cache = Cache("cache", latents=Encoder(lambda batch: batch["image"][:, :, ::8, ::8], "corners"))
    return Loader({str(folder)!r}, 2, image_size=16, device="cuda", cache=cache)
"""
    monkeypatch.chdir(write_files(tmp_path, {"on_own_gpu.py": script}))
    monkeypatch.setenv("LOCAL_RANK", "6")
    assert main(["prepare", "--loader", "on_own_gpu:make", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["made"] == 22
    assert gpus.contexts == {2}


@pytest.mark.parametrize("settings", FOR_TRAINERS)
def test_normalised_padded_whole_and_collated_batches_equal_the_hosts(gpus, folder, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    on_gpu, on_host = (Loader(folder, 4, **{"image_size": SIZE, **settings}, device=name) for name in ("cuda", "cpu"))
    assert epochs(on_gpu, 2) == epochs(on_host, 2)
    assert gpus.blocks
