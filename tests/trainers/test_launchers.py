"""Real processes under torchrun."""

import json

import pytest

from tests.everything import digests, everything, unbroken_run, write_everything
from tests.helpers import torchrun, write_shapes
from tests.jobs import EPOCHS

pytestmark = [pytest.mark.slow, pytest.mark.tooling]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("everything"))


def run_job(job, data, out, processes, restarts=0):
    command = ["-m", f"tests.jobs.{job}", data, out, f"{processes}-ranks-"]
    return torchrun(out / f"meeting-{processes}", processes, f"--max-restarts={restarts}", *command)


def result(done, path):
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(path.read_text())


def test_a_killed_rank_restarts_the_job_with_nothing_lost_or_repeated(data, tmp_path):
    done = run_job("killed", data, tmp_path, 3, restarts=1)
    assert result(done, tmp_path / "trained.json") == unbroken_run(data, EPOCHS)
    assert [result(done, tmp_path / f"start-3-ranks-{attempt}.json") for attempt in (0, 1)] == [0, 2]


def test_accelerate_shards_once_and_resumes_from_every_step(data, tmp_path):
    pytest.importorskip("accelerate")
    unbroken = unbroken_run(data, EPOCHS)
    runs = result(run_job("accelerated", data, tmp_path, 2), tmp_path / "runs.json")
    assert runs == [unbroken[done:] for done in range(len(unbroken))]


@pytest.mark.parametrize("processes", [1, 2])
def test_lightning_shards_once_and_resumes_from_every_checkpoint(data, tmp_path, processes):
    pytest.importorskip("lightning")
    unbroken = unbroken_run(data, EPOCHS + 1)
    runs = result(run_job("lit", data, tmp_path, processes), tmp_path / "runs.json")
    assert len(runs) == 1 + len(unbroken) + EPOCHS + 1
    for name, trained in runs.items():
        assert trained == unbroken[int(name.partition("-")[2]) :], name
    if processes > 1:
        halves = json.loads((tmp_path / "halves.json").read_text())
        assert halves["trained"] == [step * 2 for step in unbroken_run(data, 1)]
        assert halves["validated"] == [digests(batch) * 2 for batch in everything(data, fixed=True)]


def test_ranks_share_the_encoding_and_do_none_of_it_twice(tmp_path):
    data = write_shapes(tmp_path / "set", [(60, 90), (90, 60)] * 9)
    made, later_calls = zip(*result(run_job("prepared", data, tmp_path, 2), tmp_path / "prepared.json"))
    assert sum(made) == 18 * 2 + 18 * 2 + 1
    assert min(made) > 20
    assert later_calls == (0, 0)
