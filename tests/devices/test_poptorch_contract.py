"""What the IPU adapter assumes of poptorch. It runs on the real module where that imports, else on the double."""

import os

import pytest
import torch


class Numbers(torch.utils.data.Dataset):
    def __init__(self, count, fails_at=None):
        self.count, self.fails_at, self.offset = count, fails_at, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError(index)
        return int(index) + self.offset, os.getpid()


def numbers(batches):
    return [batch[0].tolist() for batch in batches]


@pytest.fixture
def build(poptorch):
    built = []

    def build(dataset, mode="AsyncRebatched", options=None, **settings):
        options = options or poptorch.Options().deviceIterations(2)
        built.append(poptorch.DataLoader(options, dataset, mode=poptorch.DataLoaderMode[mode], **settings))
        return built[-1]

    yield build
    for loader in built:
        loader.terminate()


def test_combined_batch_and_frozen_options(poptorch, build):
    options = poptorch.Options().deviceIterations(2).replicationFactor(3)
    options.Training.gradientAccumulation(5)
    loader = build(Numbers(130), "Sync", options, batch_size=2)
    assert (loader.combinedBatchSize, len(loader), len(next(iter(loader))[0])) == (60, 2, 60)
    with pytest.raises(AttributeError):
        options.deviceIterations(3)
    assert options.clone().deviceIterations(3).device_iterations == 3
    assert not options.exists("random_seed")


def test_fetcher_rebatches_a_copy_in_reused_buffers(build):
    dataset = Numbers(22)
    loader = build(dataset, batch_size=2, rebatched_worker_size=3)
    dataset.offset = 100
    expected = [list(range(first, first + 4)) for first in range(0, 20, 4)]
    assert numbers(loader) == numbers(loader) == expected
    assert len({batch[0].data_ptr() for batch in loader}) == 3
    assert os.getpid() not in next(iter(loader))[1].tolist()
    assert numbers(loader) == expected, "iter() in mid-epoch restarts"
    loader.terminate()
    loader.terminate()
    assert len(loader) == 5
    with pytest.raises(AssertionError):
        iter(loader)


def test_hosts_are_partitioned_unless_told_not_to(poptorch, build):
    options = poptorch.Options()
    options.Distributed.configureProcessId(1, 2)
    assert numbers(build(Numbers(5), "Sync", options, batch_size=2)) == [[2, 3]]
    whole = build(Numbers(5), "Sync", options, batch_size=2, auto_distributed_partitioning=False)
    assert numbers(whole) == [[0, 1], [2, 3]]
    with pytest.raises(ZeroDivisionError):
        build(Numbers(3), "Sync", options, batch_size=2)
    with pytest.raises(AssertionError):
        build(Numbers(8), "Sync", options, shuffle=True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "settings, error",
    [
        ({"rebatched_worker_size": 3}, AssertionError),
        ({"rebatched_worker_size": 0}, ValueError),
        ({"async_options": {"rebatched_size": 2}}, AssertionError),
        ({"async_options": {"buffers": 2}}, TypeError),
        ({"persistent_workers": True}, ValueError),
        ({"sampler": [0, 1], "shuffle": True}, ValueError),
        ({"mode": "Sync", "batch_size": None}, ValueError),
        ({"options": "not options"}, AssertionError),
    ],
)
def test_refused_settings(build, settings, error):
    with pytest.raises(error):
        build(Numbers(8), **settings)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_refused_combinations(poptorch, build):
    with pytest.raises(AssertionError):
        build(Numbers(8), options=poptorch.Options())
    with pytest.raises(poptorch.Error):
        build(Numbers(8), batch_sampler=[[0]], shuffle=True)
    with pytest.raises(Exception, match="(?i)pickle|local object"):
        build(Numbers(8), collate_fn=lambda samples: samples)
    with pytest.raises((poptorch.Error, ConnectionResetError, FileNotFoundError)):
        build([(n, "a string") for n in range(8)])


def test_failures_in_the_fetcher_lose_their_cause(poptorch, build):
    with pytest.raises(poptorch.Error, match="failed to start"):
        build(Numbers(8, fails_at=0))
    with pytest.raises(AssertionError, match="data fetcher"):
        list(build(Numbers(20, fails_at=15)))
