"""How many rows a task gets, and what becomes of the buffers of earlier sizes."""

import weakref

import pytest
import torch

from loaders import memory
from loaders.running.task_size import TaskSize

PICTURE = 3 * 256 * 256


def after(jobs, workers=2, row_seconds=1e-3, row_bytes=PICTURE, caller_row_seconds=0.0, samples=10**6):
    size = TaskSize(workers, 4, samples)
    for _ in range(jobs):
        size.adapt(row_seconds, row_bytes, caller_row_seconds)
    return size


@pytest.mark.parametrize("workers, count, rows", [(2, 256, 4), (16, 32, 2), (16, 3, 1), (0, 100, 50)])
def test_before_any_timing_a_step_is_shared_out_in_small_tasks(workers, count, rows):
    assert after(0, workers).rows_for(count) == rows


@pytest.mark.parametrize("row_seconds, rows", [(1e-4, 64), (2e-3, 32), (1.0, 4)])
def test_a_usual_task_is_bounded_by_rows_and_by_time(row_seconds, rows):
    assert after(1, row_seconds=row_seconds).rows_for(256) == rows


@pytest.mark.parametrize(
    "case, shared_rows",
    [
        ({}, 42),
        ({"jobs": 7}, 0),
        ({"caller_row_seconds": 2e-3}, 0),
        ({"caller_row_seconds": 2e-3, "workers": 16}, 0),
        ({"workers": 16}, 149),
        ({"row_seconds": 4e-5}, 170),
        ({"row_seconds": 4e-5, "row_bytes": 1000}, 480),
        ({"row_seconds": 9e-3, "row_bytes": 1000}, 7),
        ({"workers": 0}, 0),
        ({"samples": 40}, 10),
    ],
)
def test_steps_share_a_task_only_while_the_caller_waits_and_within_the_limits(case, shared_rows):
    assert after(**{"jobs": 8, **case}).shared_rows == shared_rows


def test_one_slow_step_of_the_caller_does_not_end_the_sharing_but_two_do():
    size = after(30)
    size.adapt(1e-3, PICTURE, 1.0)
    assert size.shared_rows == 42
    size.adapt(1e-3, PICTURE, 1.0)
    assert size.shared_rows == 0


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
