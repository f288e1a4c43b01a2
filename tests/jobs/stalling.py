"""The command, on storage where every picture and caption stalls. It touches $STALLED at the first one."""

import os
import time
from pathlib import Path

from loaders.cli.entry import run
from loaders.sources.shards import scanning
from loaders.storage import files


def stall(*_):
    Path(os.environ["STALLED"]).touch()
    time.sleep(600)


def stall_after_the_stamp(path, start, stop, read_range=files._read_range):
    """Reads a shard's start, from which its stamp is made, and stalls at anything further."""
    if stop > 1 << 14:
        stall()
    return read_range(path, start, stop)


files._read = stall
files._read_range = stall_after_the_stamp
os.environ["LOADERS_KERNEL"] = "off"  # or it would read the files itself
scanning._WORTH_PROCESSES = 0

if __name__ == "__main__":
    run()
