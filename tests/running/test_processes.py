"""Worker processes."""

import gc
import glob
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from loaders import Crop, GeneratedData, Loader, get_data
from loaders.errors import SampleError
from loaders.running.worker import Worker
from tests.everything import everything, write_everything
from tests.helpers import (
    ROOT,
    assert_resumes_at_every_step,
    dalle_configs,
    encoded,
    epochs,
    eventually,
    is_running,
    picture,
    rows,
    run_python,
    take,
    write_files,
    write_pairs,
)

SETTINGS = {"image_size": 16, "tokenizer": "simple", "crop": Crop(scale=(0.5, 1), flip=0.5), "workers": 2}


def make(source, processes=True, **changes):
    return Loader(source, 4, processes=processes, **{**SETTINGS, **changes})


def workers_of(loader):
    return [psutil.Process(worker._process.pid) for worker in loader._cursor.feed._workers._processes._workers]


def are_gone(processes):
    return eventually(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize("changes", [{}, {"dtype": "bfloat16", "workers": 3}, {"image_size": 512, "workers": 1}])
def test_they_give_the_same_bytes_as_threads(tmp_path, caplog, changes):
    write_pairs(tmp_path, 14, damaged={3})
    loader, threads = make(tmp_path, **changes), make(tmp_path, False, **changes)
    found = epochs(loader, 2)
    assert caplog.text.count("replacing a damaged sample") == 1
    assert found == epochs(threads, 2)
    assert loader.damaged == threads.damaged
    assert loader.stats.replaced == 2


def test_with_everything_at_once_and_other_sources(tmp_path, folder):
    data = write_everything(tmp_path)
    assert epochs(everything(data, 1, processes=True)) == epochs(everything(data, 1))
    assert take(make(GeneratedData()), 3) == take(make(GeneratedData(), False), 3)
    in_processes = get_data(dalle_configs(folder, worker_processes=True), None, 16)
    assert epochs(in_processes) == epochs(get_data(dalle_configs(folder), None, 16))
    assert workers_of(in_processes)


def test_resume_is_exact_across_kinds_of_worker(tmp_path):
    write_pairs(tmp_path, 10)
    assert_resumes_at_every_step(make(tmp_path, False), lambda: make(tmp_path), 2)


def shared_memory_of(processes):
    """Returns the files in /dev/shm that these have mapped, or that are named for one. Other programs use it too."""
    mapped = {region.path for process in processes for region in process.memory_maps()}
    named = [path for process in processes for path in glob.glob(f"/dev/shm/*[!0-9]{process.pid}[!0-9]*")]
    return {path for path in mapped if path.startswith("/dev/shm/")}.union(named)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_they_last_as_long_as_their_loader_and_leave_no_shared_memory(folder):
    shared = shared_memory_of([psutil.Process()])
    loader = make(folder)
    take(loader, 1)
    workers = workers_of(loader)
    assert epochs(loader, 2) == epochs(make(folder, False), 2)
    assert workers_of(loader) == workers
    assert shared_memory_of([psutil.Process(), *workers]) <= shared
    del loader
    gc.collect()
    assert len(workers) == 2
    assert are_gone(workers)


@pytest.mark.parametrize("step", [0, 1, 24])
@pytest.mark.posix
def test_a_killed_worker_is_replaced(tmp_path, caplog, step):
    """An epoch is longer than prefetch reaches, so some of its tasks are handed out after the kill."""
    folder = write_pairs(tmp_path, 24 * 4)
    loader = make(folder, transform=lambda image: (time.sleep(0.01), image)[1])
    found = []
    for _ in range(2):
        for batch in loader:
            if len(found) == step:
                workers_of(loader)[0].kill()
            found.append(rows(batch))
    assert found == epochs(make(folder, False, transform=lambda image: image), 2)
    assert "killed by signal 9" in caplog.text
    assert all(worker.is_running() for worker in workers_of(loader))


@pytest.mark.posix
def test_every_thread_learns_how_a_worker_ended(folder, monkeypatch):
    def reap_and_stall(*arguments, reap=os.waitpid):
        reaped = reap(*arguments)
        time.sleep(0.2)  # the status is taken from the system, and not yet stored
        return reaped

    worker = Worker(make(folder)._cursor.feed.builder)
    worker._process.kill()
    monkeypatch.setattr(os, "waitpid", reap_and_stall)
    with ThreadPoolExecutor(2) as pool:
        assert all("killed by signal 9" in fate for fate in pool.map(Worker._fate, [worker] * 2))


@pytest.mark.posix
def test_a_sample_that_kills_its_worker_is_named_at_its_own_step(tmp_path):
    write_pairs(tmp_path, 20)
    write_files(tmp_path, {"013.jpg": encoded(picture(33, 33))})
    loader = make(tmp_path, shuffle=False, transform=lambda image: os._exit(3) if image.width == 33 else image)
    with pytest.raises(SampleError, match="013.jpg: a worker process exited with status 3"):
        list(loader)
    assert loader.state_dict()["step"] == 3


@pytest.mark.posix
def test_a_dead_worker_is_noticed_even_if_its_child_lives_on(tmp_path):
    def transform(image):
        if os.fork() == 0:
            time.sleep(10)
        os._exit(1)

    with pytest.raises(SampleError, match="exited with status 1"):
        list(make(write_pairs(tmp_path, 1), transform=transform, workers=1))


@pytest.mark.posix
def test_an_error_arrives_with_its_sample_and_traceback(folder):
    def failing_transform(image):
        raise ValueError("no good")

    with pytest.raises(SampleError, match="000.jpg: ValueError: no good") as caught:
        list(make(folder, shuffle=False, transform=failing_transform))
    cause = caught.value.__cause__
    assert repr(cause) == "ValueError('no good')"
    assert "failing_transform" in str(cause.__cause__)


class NeedsTwoArguments(Exception):
    def __init__(self, message, _):
        super().__init__(message)


@pytest.mark.parametrize("error", [ValueError(lambda: None), NeedsTwoArguments("odd", 2), KeyError("é" * 99_999)])
@pytest.mark.posix
def test_a_cause_that_cannot_travel_leaves_its_traceback(folder, error):
    def transform(image):
        raise error

    with pytest.raises(SampleError, match=f"000.jpg: {type(error).__name__}") as caught:
        list(make(folder, shuffle=False, transform=transform, workers=1))
    assert str(caught.value.__cause__).startswith("in a worker process:")


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
@pytest.mark.posix
def test_they_end_with_a_parent_that_is_stopped(folder, stop):
    script = f"""
import signal, sys, time
from loaders import Loader
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
try:
    for batch in Loader({str(folder)!r}, 4, workers=2, processes=True):
        print("running", flush=True)
        time.sleep(60)
except KeyboardInterrupt:
    sys.exit(130)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as parent:
        assert parent.stdout.readline() == "running\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
        (os.kill if stop == "SIGKILL" else os.killpg)(parent.pid, signal.Signals[stop])
        assert len(workers) >= 2
        assert are_gone(workers)
        assert parent.stderr.read() == ""


def ending_on_a_narrow_picture(image):
    return os._exit(3) if image.width == 33 else image


def test_spawned_ones_are_replaced_and_a_deadly_sample_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    write_files(write_pairs(tmp_path, 12), {"009.jpg": encoded(picture(33, 33))})
    loader = make(tmp_path, shuffle=False, transform=ending_on_a_narrow_picture, workers=1)
    with pytest.raises(SampleError, match="009.jpg: a worker process exited with status 3"):
        list(loader)
    assert loader.state_dict()["step"] == 2
    assert "starting another" in caplog.text


def test_a_script_with_no_guard_is_told_so_instead_of_hanging(folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing, sys
multiprocessing.set_start_method("spawn", force=True)
if __name__ != "__main__":
    sys.exit(1)  # as multiprocessing ends one that starts workers again, but without the wait for torch
from loaders import Loader
list(Loader({str(folder)!r}, 4, tokenizer="simple", workers=1, processes=True))
""")
    assert 'lacks `if __name__ == "__main__":`' in run_python(tmp_path / "script.py", path=[ROOT]).stderr


def test_they_can_be_spawned(folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing
from loaders import Loader, LoaderError
from tests.encoders import Model, cache_of, make
from tests.helpers import epochs
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    build = lambda **more: make({str(folder)!r}, cache_of({str(tmp_path / "cache")!r}, Model()), workers=1, **more)
    print(epochs(build(processes=True), 2) == epochs(build(), 2))
    try:
        list(Loader({str(folder)!r}, 4, transform=lambda image: image, processes=True))
    except LoaderError as error:
        print(error)
""")
    done = run_python(tmp_path / "script.py", path=[ROOT])
    assert done.stdout.startswith("True\n"), done.stderr
    assert "must be picklable" in done.stdout, done.stderr
