"""Scenes in which two ranks differ, or only one takes part. Each returns what its rank saw, for the test to judge."""

import itertools
import logging
from unittest import mock

import torch.distributed

from loaders import Loader, get_data
from loaders.errors import SettingError
from loaders.running import meetings
from tests.helpers import dalle_configs
from tests.jobs import Job

job = Job()


def make(name="a", **settings):
    return Loader(job.data / name, 2, image_size=8, workers=0, **settings)


def outcome(loader):
    """The steps of an epoch in which the ranks keep in step, as training does, or else the error."""
    try:
        with patient():
            return len([torch.distributed.barrier() for _ in loader])
    except SettingError as error:
        return str(error)


def in_step(loader):
    """The same, for an epoch whose last step may be refused on one rank only."""
    steps = iter(loader)
    for _ in range(len(loader) - 1):
        next(steps)
        torch.distributed.barrier()
    try:
        return len(list(steps))
    except SettingError as error:
        return str(error)


def patient():
    """For a meeting that both ranks come to. On a busy machine, one may be late by more than the usual wait."""
    return mock.patch.object(meetings, "_MEETING_SECONDS", 90)


def impatient():
    """For a meeting that only one rank comes to."""
    return mock.patch.object(meetings, "_MEETING_SECONDS", 0)


def in_turn(batches):
    """The steps that this rank takes while the other waits, or else the error. Rank 0 goes first."""
    if job.rank == 1:
        torch.distributed.barrier()
    try:
        with impatient():
            return len(list(batches))
    except SettingError as error:
        return str(error)
    finally:
        if job.rank == 0:
            torch.distributed.barrier()


def seeds():
    return outcome(make(seed=42 + job.rank))


def seeds_with_ranks_given():
    return outcome(make(seed=job.rank, rank=job.rank, world_size=2))


def seeds_of_get_data():
    return outcome(get_data(dalle_configs(job.data / "a", random_seed=job.rank), None, 8))


def data():
    return outcome(make("ab"[job.rank]))


def own_data():
    return outcome(make("ab"[job.rank], seed=job.rank, world_size=1))


def own_groups():
    groups = [torch.distributed.new_group([rank]) for rank in range(2)]
    return outcome(make("ab"[job.rank], group=groups[job.rank]))


def restored_seeds():
    loader = make(seed=job.rank)
    next(iter(loader))
    loader.load_state_dict(make(seed=7).state_dict())
    return outcome(loader)


def look():
    loader = make()
    with mock.patch.object(meetings.Meeting, "join") as join:
        if job.rank == 0:
            next(iter(loader))
    return [join.call_count, outcome(loader)]


def validation_on_one_rank():
    """Rank 1 trains while rank 0 goes through other data, under another seed."""
    with impatient(), mock.patch.object(logging.getLogger("loaders"), "warning") as warning:
        validated = len(list(make("b", seed=5, fixed=True))) if job.rank == 0 else 0
    return [validated, len(list(make())), ["world_size=1" in call.args[0] for call in warning.call_args_list]]


def seeds_on_different_lines():
    if job.rank == 0:
        return in_turn(make(seed=0, drop_last=True))
    return in_turn(make(seed=1, drop_last=True))


def seeds_of_single_steps():
    loader = make(seed=job.rank)
    return outcome(next(loader.forever()) for _ in range(3))


def one_more_loader_without_peers():
    wanted = [("a", 1), ("a", None), ("b", None)][job.rank :]
    loaders = [make(name, world_size=world_size) for name, world_size in wanted]
    return [outcome(loader) for loader in loaders[-2:]]


def preview_on_one_rank():
    loader = make()
    if job.rank == 0:
        with impatient():
            list(itertools.islice(loader, 2))
    return in_turn(loader)


def state_on_one_rank():
    loader = make()
    if job.rank == 0:
        loader.load_state_dict({**loader.state_dict(), "step": 1})
    return in_turn(loader)


def epoch_on_one_rank():
    loader = make()
    outcome(loader)
    if job.rank == 0:
        list(loader)
    return in_step(loader)


def epoch_on_one_rank_that_goes_back():
    loader = make()
    outcome(loader)
    if job.rank == 0:
        state = loader.state_dict()
        list(loader)
        loader.load_state_dict(state)
    return in_step(loader)


def different_moments():
    """Rank 0 previews and goes back. Then it runs all its loops, some left early, before rank 1 begins."""

    def loops():
        if job.rank == 0:
            state = loader.state_dict()
            list(itertools.islice(loader, 2))
            list(itertools.islice(loader, 2))
            loader.load_state_dict(state)
        for steps in (3, 2, 3, 2, 2):
            yield from itertools.islice(loader, steps)

    loader = make()
    return in_turn(loops())


def preparing_different_data():
    with impatient():
        prepared = make("ab"[job.rank], cache=job.out / "different").prepare()
    return prepared.made + prepared.reused  # The two sets have files alike, whose entries either may make first.


def main_process_first():
    loader = make(cache=job.out / "first")
    if job.rank:
        torch.distributed.barrier()
    prepared = loader.prepare()
    if not job.rank:
        torch.distributed.barrier()
    return [prepared.made, prepared.reused]


def preparing_after_one_rank_did():
    if job.rank == 0:
        make("b", cache=job.out / "validation").prepare()
    make(cache=job.out / "training").prepare()
    loader = make(cache=job.out / "training")
    return sum(1 for _ in loader) * 2 - loader.stats.cached


SCENES = [seeds, seeds_with_ranks_given, seeds_of_get_data, data, own_data, own_groups, restored_seeds, look]
SCENES += [validation_on_one_rank, main_process_first, preparing_after_one_rank_did]
SCENES += [seeds_on_different_lines, seeds_of_single_steps, one_more_loader_without_peers]
SCENES += [preview_on_one_rank, state_on_one_rank, different_moments, preparing_different_data]
SCENES += [epoch_on_one_rank, epoch_on_one_rank_that_goes_back]
results = {scene.__name__: job.gather([scene()]) for scene in SCENES}
job.write("scenes.json", results)
job.finish()
