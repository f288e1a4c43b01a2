"""`collate_fn=`: what it gets, where it runs, its draws and its errors."""

import collections
import dataclasses
import functools
import os
import random
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from loaders import Cache, Crop, Encoder, Loader, SyntheticData
from loaders.errors import DamagedContent, SampleError, SettingError
from tests.helpers import epochs, rows, write_pairs

WORKERS = [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def make(source, function, batch_size=4, **settings):
    usual = {
        "image_size": 16,
        "workers": 2,
        "crop": Crop(flip=0.5),
        "tokenizer": {"clip": "clip"},
        "text_len": "longest",
    }
    return Loader(source, batch_size, collate_fn=function, **{**usual, **settings})


def keys(batch):
    return [row["key"] for row in batch]


@pytest.mark.parametrize("workers", WORKERS)
def test_torchs_own_function_gives_the_usual_batch(tmp_path, workers):
    source = write_pairs(tmp_path, 11, damaged=[3])
    loader, usual = (
        make(source, each, rank=1, world_size=2, fixed=True, **workers) for each in (default_collate, None)
    )
    assert epochs(loader, 2) == epochs(usual, 2)
    assert loader.damaged == usual.damaged
    assert loader.stats.replaced == usual.stats.replaced


def place(batch):
    return os.getpid(), threading.current_thread() is threading.main_thread()


def test_it_runs_on_a_worker(folder):
    assert set(make(folder, place)) == {(os.getpid(), False)}
    assert os.getpid() not in dict(make(folder, place, processes=True))


def test_threads_take_turns_in_it(folder):
    inside = []

    def alone(batch):
        inside.append(1)
        time.sleep(0.01)
        return len(inside) * inside.pop()

    assert set(make(folder, alone, workers=4)) == {1}


def drawing(batch):
    return keys(batch), torch.rand(2).tolist(), torch.randperm(50).tolist()


def test_draws_follow_the_step_and_the_rank_and_leave_the_loops_alone(folder):
    before = torch.get_rng_state()
    runs = [[batch for _ in range(2) for batch in loader] for loader in (make(folder, drawing, **w) for w in WORKERS)]
    assert runs[0] == runs[1] == runs[2]
    assert torch.get_rng_state().equal(before)
    halves = [batch for rank in range(2) for batch in make(folder, drawing, 2, rank=rank, world_size=2)]
    for run in (runs[0], halves):
        assert len({str(draws) for _, *draws in run}) == len(run)
    first, second = make(folder, drawing), make(folder, drawing, processes=True)
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == runs[0][2:6]


def shared(batch):
    return random.random(), np.random.rand()


def from_own(generator, batch):
    return torch.tensor(generator.random())


def test_other_generators_repeat_or_stop_the_run(folder):
    assert list(make(folder, shared, workers=0)) == list(make(folder, shared, processes=True))
    with pytest.raises(SettingError, match="your collate_fn gives other results.*processes=True"):
        list(make(folder, shared))
    with pytest.raises(SettingError, match="your collate_fn gives other results"):
        list(make(folder, functools.partial(from_own, np.random.default_rng(0)), processes=True))


@pytest.mark.posix
def test_it_may_change_its_rows_and_never_runs_ahead_of_its_epoch(folder):
    offset = [0]

    def changing(batch):
        return offset[0] + batch.pop()["source_index"].add_(1).item()

    for processes in (False, True):
        loader = make(folder, changing, processes=processes)
        for offset[0] in (0, 10):
            assert set(loader) == {offset[0] + 1}


def nest(batch):
    large = torch.arange(60_000.0).view(200, 300)
    tensors = [batch[0]["image"], large.T, large[3].bfloat16(), torch.tensor(True), torch.empty(0, 2)]
    return collections.OrderedDict(pair=Pair(Box(tensors), None), words=("a", np.arange(20_000)))


def test_any_containers_come_back_from_a_process_and_their_tensors_go_to_the_device(folder):
    here, there = (next(iter(make(folder, nest, processes=processes))) for processes in (False, True))
    assert all(map(torch.equal, here["pair"].left.content, there["pair"].left.content))
    assert np.array_equal(there["words"][1], np.arange(20_000))
    assert there["words"][1].flags.writeable
    moved = next(iter(make(folder, nest, device="meta")))
    assert type(moved) is collections.OrderedDict
    assert moved["words"][0] == "a"
    assert {tensor.device.type for tensor in moved["pair"].left.content} == {"meta"}


def both(batch):
    return {**default_collate(batch), "drawn": torch.rand(len(batch))}


@pytest.mark.parametrize("workers", WORKERS)
def test_rows_hold_an_encoders_results_before_and_after_they_are_stored(folder, tmp_path, workers):
    def loader(function):
        encoder = Encoder(lambda batch: [torch.ones(len(text)) for text in batch["caption"]], "letters")
        return make(folder, function, cache=Cache(tmp_path / str(bool(function)), embeddings=encoder), **workers)

    filling = epochs(loader(both))
    assert loader(both).prepare().left_out == 0
    assert epochs(loader(both)) == filling
    assert [[{**row, "drawn": 0} for row in step] for step in filling] == [
        [{**row, "drawn": 0} for row in step] for step in epochs(loader(None))
    ]


def fragile(kind, batch):
    if "009.jpg" in keys(batch):
        raise kind("no good")
    return keys(batch)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", [OSError, DamagedContent, StopIteration])
def test_an_error_comes_at_its_step_with_the_keys_and_the_traceback(folder, workers, kind):
    loader, seen = make(folder, functools.partial(fragile, kind), shuffle=False, **workers), []
    with pytest.raises(SampleError, match="collate_fn failed on a batch with 008.jpg, .*011.jpg: .*no good") as caught:
        seen.extend(loader)
    assert len(seen) == 2
    assert not loader.damaged
    assert loader.state_dict()["step"] == 2
    assert "in fragile" in "".join(traceback.format_exception(None, caught.value, caught.tb))


@pytest.mark.posix
def test_one_that_kills_its_process_names_the_batch(folder):
    with pytest.raises(SampleError, match="000.jpg: a worker process exited with status 3 while loading its batch"):
        list(make(folder, lambda batch: os._exit(3), shuffle=False, processes=True))


def test_whole_pictures_are_bytes_for_a_processor_unless_floats_are_asked_for(folder):
    def dtype(**settings):
        return next(iter(make(folder, lambda batch: batch[0]["image"].dtype, **settings)))

    assert dtype(image_size=None) == torch.uint8
    assert dtype() == dtype(image_size=None, value_range=(-1, 1)) == torch.float32


def test_synthetic_data_and_a_refusal(folder):
    one, other = Loader(SyntheticData(8), 4, image_size=8, collate_fn=default_collate)
    assert rows(one) == rows(other)
    assert len(one["key"]) == 4
    with pytest.raises(SettingError, match="collate_fn must be callable"):
        make(folder, "default")


def first_ids(batch):
    return default_collate(batch)["tokens"]["clip"][:, 0]


def test_a_column_of_one_row_travels(folder):
    loader = make(folder, first_ids, 1, processes=True)
    assert next(iter(loader)).tolist() == [49406]
