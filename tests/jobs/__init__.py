"""Training scripts that the tests launch with torchrun, and what they share."""

import gc
import json
import os
import sys
import weakref
from pathlib import Path

import torch.distributed
import torch.distributed.nn  # imported later, its default arguments would keep the process group for ever

from tests.helpers import eventually

EPOCHS = 2


class Job:
    """Arguments: the data, a folder for results, and a name for this launch."""

    def __init__(self):
        self.data, self.out = map(Path, sys.argv[1:3])
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.attempt = f"{sys.argv[3]}{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        # A file, since torch's TCP store would listen on every interface.
        store = (self.out / f"store-{self.attempt}").as_uri()
        torch.distributed.init_process_group("gloo", store, rank=self.rank, world_size=self.world_size)

    def gather(self, digests):
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, digests)
        return sum(parts, [])

    def once_all_have_a_piece(self, scene):
        """Waits until every rank is at work on a scene. On a busy machine, one could otherwise do all of it alone."""
        (self.out / f"{scene}-{self.rank}").touch()
        assert eventually(lambda: all((self.out / f"{scene}-{rank}").exists() for rank in range(self.world_size)))

    def write(self, name, value):
        if self.rank == 0:
            (self.out / "draft").write_text(json.dumps(value))
            (self.out / "draft").replace(self.out / name)

    def finish(self):
        """Gloo's threads end only when the group is freed. One that outlives Python may abort the process."""
        group = weakref.ref(torch.distributed.group.WORLD)
        gc.collect()  # wrapped models hold the group
        torch.distributed.destroy_process_group()
        assert group() is None, "something still holds the process group"
