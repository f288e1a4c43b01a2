"""Indexes, checks and prepares on a local Ray and without one. In each job on Ray, one worker is killed."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import ray

from loaders import Shards, Source
from loaders.cli.main import main
from loaders.parallel import on_ray
from tests.encoders import Model, cache_of, make
from tests.helpers import epochs

data, out = map(Path, sys.argv[1:])


def dying_once(work, shared, item, run=on_ray._run):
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
    checked, _ = json.JSONDecoder().raw_decode(report.getvalue())  # Ray may tell of the killed worker even later
    return index, done.made + done.reused, done.damaged, epochs(again), again.stats.kept, checked


local = results("local", None)
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000)
on_ray._run = dying_once
in_cluster = results("ray", "auto")
(out / "result.json").write_text(
    json.dumps({"same": [ours == theirs for ours, theirs in zip(local, in_cluster)], "damaged": list(local[2])})
)
ray.shutdown()
