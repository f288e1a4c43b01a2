"""How many rows a task gets, and what becomes of the buffers of earlier sizes."""

import weakref

import pytest
import torch

from loaders import Loader, memory
from loaders.plan.steps import Slots
from loaders.running.task_size import Cost, TaskSize
from tests.helpers import encoded, picture, write_files

PICTURE = 3 * 256 * 256


def step(rows, bucket=0):
    return Slots.of(range(rows), bucket)


def after(jobs, workers=2, row_seconds=1e-3, row_bytes=PICTURE, caller_seconds=0.0, epoch_rows=10**6):
    size = TaskSize(workers, 4, epoch_rows)
    for _ in range(jobs):
        size.adapt(step(20), Cost(row_seconds, row_bytes), caller_seconds)
    return size


@pytest.mark.parametrize("workers, count, rows", [(2, 256, 4), (16, 32, 2), (16, 3, 1), (0, 100, 50)])
def test_before_any_timing_a_step_is_shared_out_in_small_tasks(workers, count, rows):
    assert after(0, workers).rows_in_task(step(count)) == rows


@pytest.mark.parametrize("row_seconds, rows", [(1e-4, 64), (2e-3, 32), (1.0, 4)])
def test_a_usual_task_is_bounded_by_rows_and_by_time(row_seconds, rows):
    assert after(1, row_seconds=row_seconds).rows_in_task(step(256)) == rows


@pytest.mark.parametrize(
    "case, steps",
    [
        ({}, 2),
        ({"jobs": 7}, 1),
        ({"caller_seconds": 0.019}, 2),
        ({"caller_seconds": 0.021}, 1),
        ({"workers": 16}, 7),
        ({"row_seconds": 3e-4, "row_bytes": 1000}, 4),
        ({"row_seconds": 4e-5}, 8),
        ({"row_seconds": 4e-5, "row_bytes": 1000}, 24),
        ({"row_seconds": 9e-3, "row_bytes": 1000}, 1),
        ({"row_seconds": 4e-5, "epoch_rows": 240}, 3),
        ({"workers": 0}, 1),
    ],
)
def test_steps_share_a_task_only_in_a_hurry_and_within_the_limits(case, steps):
    assert after(**{"jobs": 8, **case}).steps_in_task(step(20)) == steps


def test_each_bucket_has_its_own_cost():
    size = after(20, row_seconds=4e-5, row_bytes=1000)
    assert size.steps_in_task(step(20, bucket=1)) == 1
    size.adapt(step(20, bucket=1), Cost(1e-4, 4 * PICTURE), 0)
    assert [size.steps_in_task(step(20, bucket)) for bucket in (0, 1)] == [24, 2]


def test_one_slow_step_of_the_caller_does_not_end_the_sharing_but_two_do():
    size = after(30)
    found = []
    for _ in range(2):
        size.adapt(step(20), Cost(1e-3, PICTURE), 1.0)
        found.append(size.steps_in_task(step(20)))
    assert found == [2, 1]


def test_smaller_buffers_are_freed_when_tasks_grow_and_several_sizes_are_still_recycled(monkeypatch):
    made = []
    aligned = memory._aligned

    def watched(nbytes):
        buffer = aligned(nbytes)
        made.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(memory, "_aligned", watched)
    allocate = memory.RecyclingAllocator()
    allocate((1 << 17,), torch.uint8)
    assert made[0]() is not None
    for nbytes in [1 << 18, 1 << 20] * 10:
        allocate((nbytes,), torch.uint8)
    assert [each().nbytes for each in made if each() is not None] == [1 << 20, 1 << 18]
    assert len(made) == 4

    kept = [allocate((1 << 20,), torch.uint8) for _ in range(3)][0]
    del allocate
    assert [each().nbytes for each in made if each() is not None] == [kept.numel()]


def test_preparing_counts_all_entries_when_steps_share_a_task(tmp_path, monkeypatch):
    monkeypatch.setattr(TaskSize, "steps_in_task", lambda self, step: 3)
    jpeg = encoded(picture(8, 8))
    files = {f"{n}.{kind}": each for n in range(200) for kind, each in (("jpg", jpeg), ("txt", "a"))}
    loader = Loader(write_files(tmp_path / "set", files), 4, image_size=8, workers=2, cache=tmp_path / "cache")
    assert loader.prepare()[:3] == (200, 0, 0)
