"""Indexes, checks and prepares on a local Ray and without one. In each job on Ray, one worker is killed."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import ray

from loaders import Shards, Source, spread
from loaders.cli.main import main
from tests.encoders import Model, cache_of, make
from tests.helpers import epochs

data, out = map(Path, sys.argv[1:])


def dying_once(work, shared, item, run=spread._run):
    result = run(work, shared, item)
    with contextlib.suppress(FileExistsError):
        (out / f"killed-{work.__name__}").touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)
    return result


def results(name, address):
    source = Source(data, shards=Shards(index=out / name / "index", ray=address))
    done = make(source, cache_of(out / name / "cache", Model())).prepare(address)
    again = make(source, cache_of(out / name / "cache", Model()))
    with contextlib.redirect_stdout(io.StringIO()) as report:
        main(["check", str(data), "--deep", "--json", *(["--ray", address] if address else [])])
    index = {path.name: path.read_bytes() for path in (out / name / "index").glob("set-*/*")}
    return index, done.made + done.reused, done.damaged, epochs(again), again.stats.kept, json.loads(report.getvalue())


local = results("local", None)
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000)
spread._run = dying_once
on_ray = results("ray", "auto")
(out / "result.json").write_text(
    json.dumps({"same": [ours == theirs for ours, theirs in zip(local, on_ray)], "damaged": list(local[2])})
)
ray.shutdown()
