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


read_range = files._read_range
files._read = stall
os.environ["LOADERS_KERNEL"] = "off"  # or it would read the files itself
# A shard stalls once its start has been read for its stamp.
files._read_range = lambda path, start, stop: (stall if stop > 1 << 14 else read_range)(path, start, stop)
scanning._WORTH_PROCESSES = 0

if __name__ == "__main__":
    run()
