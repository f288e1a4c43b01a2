"""Spreads a one-off job over a Ray cluster."""

from __future__ import annotations

import logging
from typing import Any, Callable, Generator, Sequence

from loaders.errors import LoaderError, SettingError
from loaders.extras import import_extra
from loaders.parallel.ordered import Item, Result, in_order

_RETRIES = 5  # of a task whose worker dies
_TASKS_AHEAD = 4  # for each CPU


def spread_on_ray(
    work: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item], address: str, gpus: int = 0
) -> Generator[Result, None, None]:
    """Yields `work(shared, item)` for each item, in order. It may run twice, if its worker dies."""
    ray = _connected(address)
    if gpus and not ray.cluster_resources().get("GPU"):
        raise SettingError(f'the Ray cluster at {address!r} has no GPU for the encoders; add one, or use device="cpu"')
    # By default Ray starts a new process for each task on a GPU, which would load the models again.
    remote_run = ray.remote(num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(_run)
    shared_reference = ray.put(shared)
    most_ahead = _TASKS_AHEAD * int(ray.cluster_resources().get("CPU", 1))
    running = []

    def start(item: Item) -> object:
        task = remote_run.remote(work, shared_reference, item)
        running.append(task)
        return task

    def finish(task: object) -> Result:
        result, error = ray.get(task)
        running.remove(task)
        if error is not None:
            raise error
        return result

    try:
        yield from in_order(items, start, finish, lambda ahead, _: len(ahead) < most_ahead)
    except ray.exceptions.RayError as error:
        raise LoaderError(f"a task on Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        for task in running:
            ray.cancel(task)


def _run(work: Callable[[Any, Any], Any], shared: Any, item: Any) -> tuple[Any, LoaderError | None]:
    """Returns a task's result and its error. Ray would wrap an error that is raised in one of its own."""
    try:
        return work(shared, item), None
    except LoaderError as error:
        return None, error


def _connected(address: str) -> Any:
    """Returns the `ray` module, connected to the cluster at `address` unless it already has one."""
    ray = import_extra("ray", "ray", "a Ray cluster")
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise SettingError(f"cannot reach a Ray cluster at {address!r}: {str(error).splitlines()[0]}") from error
    return ray
