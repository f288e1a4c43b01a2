"""Ctrl-C, as a terminal sends it: to the whole process group."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers import DOUBLE, ROOT, eventually, is_running
from tests.shards import write_tars

pytestmark = pytest.mark.slow


def interrupt(arguments, is_ready, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(DOUBLE)]), **variables}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    ) as command:
        try:
            process = psutil.Process(command.pid)
            assert eventually(lambda: command.poll() is not None or is_ready(process))
            assert command.poll() is None, command.stderr.read()
            everyone = [process, *process.children(recursive=True)]
            os.killpg(command.pid, signal.SIGINT)
            assert eventually(lambda: not any(map(is_running, everyone)))
            printed = command.stderr.read()
            assert command.wait() == 130
            assert all(line.startswith("warning: the cache") for line in printed.splitlines())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
@pytest.mark.parametrize(
    "arguments", [[ROOT / "run.py", "--generated-data", "--epochs=1000"], ["-m", "examples.dalle"]]
)
def test_while_torch_is_imported(arguments):
    interrupt(arguments, lambda process: any("libtorch" in each.path for each in process.memory_maps()))


@pytest.mark.parametrize(
    "arguments",
    [
        "--device cpu --batch-size 4 --input-folder {folder} --worker-processes",
        "--device ipu --batch-size 4 --input-folder {folder}",
        "check {folder} --deep",
        "check {own}/shards",
        "prepare {folder} --cache {own}/cache",
        "train-tokenizer --input-folder {folder} --output {own}/model",
    ],
)
def test_even_while_a_read_is_stalled(folder, tmp_path, arguments):
    write_tars(tmp_path / "shards", 2)
    command = [ROOT / "tests/jobs/stalling.py", *arguments.format(folder=folder, own=tmp_path).split()]
    stalled = tmp_path / "stalled"
    interrupt(command, lambda _: stalled.exists(), STALLED=str(stalled), XDG_CACHE_HOME=str(tmp_path))
