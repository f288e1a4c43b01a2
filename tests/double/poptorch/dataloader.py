import enum
import math

import torch

from poptorch.options import Options
from poptorch.ring import Error, Ring


class DataLoaderMode(enum.IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


class DataLoader(torch.utils.data.DataLoader):
    """What it does not imitate raises NotImplementedError, so that nothing passes by accident."""

    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        batch_sampler=None,
        **kwargs,
    ):
        assert isinstance(options, Options)
        hosts = options.Distributed.numProcesses if auto_distributed_partitioning else 1
        if batch_sampler is not None and (batch_size != 1 or shuffle or hosts > 1):
            raise Error("`batch_sampler` excludes batch_size, shuffle and auto_distributed_partitioning")
        options._freeze()
        self._accessor = None
        iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if hosts > 1:
            assert not iterable
            assert batch_size is not None
            assert not shuffle or options.exists("random_seed")
        if batch_size is None and drop_last:
            raise ValueError("batch_size=None excludes drop_last")
        if batch_sampler is not None or batch_size is None or iterable or not drop_last or (hosts > 1 and shuffle):
            raise NotImplementedError

        replicas = options.replication_factor // options.input_group_size
        rows = math.prod((batch_size, options.device_iterations, replicas, options.Training.gradient_accumulation))
        self.options = options
        self.combinedBatchSize = rows
        if hosts > 1:
            block = len(dataset) // (rows * hosts) * rows
            if not block:
                raise ZeroDivisionError
            first = options.Distributed.processId * block
            dataset = torch.utils.data.Subset(dataset, range(first, first + block))

        self._rebatches = mode == DataLoaderMode.AsyncRebatched
        chunk = rebatched_worker_size if self._rebatches and rebatched_worker_size is not None else rows
        assert chunk <= rows, "rebatched_worker_size must be <= the combined batch size"
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        settings = {"num_workers": num_workers, "drop_last": not self._rebatches, "persistent_workers": persistent}
        super().__init__(dataset, chunk, shuffle, **settings, **kwargs)
        if self._rebatches or mode == DataLoaderMode.Async:
            assert "rebatched_size" not in (async_options or {})
            assert rows > 1 or not self._rebatches, "rebatched_size must be None or greater than 1"
            self._accessor = Ring(self, rows if self._rebatches else None, **(async_options or {}))

    def __len__(self):
        return len(self.dataset) // self.combinedBatchSize if self._rebatches else super().__len__()

    def __iter__(self):
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def terminate(self):
        if self._accessor is not None:
            self._accessor.terminate()
