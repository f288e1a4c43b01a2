"""Runs earlier releases from the git history. Today's code must give what they gave, and open what they stored."""

import pickle
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from loaders.errors import StateError
from loaders.sources.shards import scanning
from tests.helpers import ROOT, run_python
from tests.released import changes, records, scenarios
from tests.released.compare import assert_alike, assert_reports_alike, assert_states_alike, without
from tests.released.inputs import first, second
from tests.released.releases import FIRST, RELEASES, SECOND, TABLES, Release
from tests.released.runs import (
    OTHER_BATCH_SIZE,
    SAVED_AFTER,
    SET_RECORDS,
    reports,
    rest_of_epoch,
    run_changed,
    run_dataset,
    run_loader,
    steps,
)

pytestmark = pytest.mark.slow

CHANGES = ("STATE_IS_ENOUGH", "NEEDS_SET_RECORD")


class Recording(NamedTuple):
    """What a release left behind."""

    release: Release
    root: Path  # It holds the datasets, the caches, and the user's cache in home/.
    results: dict
    files: list  # its shard indexes, headers and set records

    def program(self, name):
        return self.release.programs(*TABLES)[name](self.root)


def check_out(commit, folder):
    """The release's code, beside today's programs."""
    archive = subprocess.run(["git", "archive", commit, "loaders"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {commit} is not in this checkout's history")
    subprocess.run(["tar", "x"], cwd=folder, check=True, input=archive.stdout)
    shutil.copytree(ROOT / "tests/released", folder / "tests/released")
    (folder / "tests/__init__.py").touch()


def run_release(release, inputs, tmp_path_factory):
    code = tmp_path_factory.mktemp("release")
    root = tmp_path_factory.mktemp("released")
    home = root / "home"
    check_out(release.commit, code)
    for module in inputs:
        module.write_datasets(root)
    program = ["-m", "tests.released.record", release.commit, root]
    done = run_python(*program, path=[code], cwd=code, XDG_CACHE_HOME=str(home))
    assert done.returncode == 0, done.stderr[-4000:]
    results = pickle.loads((root / "results.pickle").read_bytes())
    assert code in Path(results["code"]).parents
    files = [path for path in home.rglob("*") if path.is_file()]
    return Recording(release, root, results, files)


@pytest.fixture(scope="module", name=FIRST.commit)
def first_recording(tmp_path_factory):
    return run_release(FIRST, [first], tmp_path_factory)


@pytest.fixture(scope="module", name=SECOND.commit)
def second_recording(tmp_path_factory):
    return run_release(SECOND, [first, second], tmp_path_factory)


def stored(recording):
    """The status of what must not change. New files may join the release's, except in a cache.

    A cache's own index is left out, since it may gain shortcuts to its entries.
    """
    cache = recording.root / "cache"
    paths = [*recording.files, *cache.glob("*.data"), *cache.glob("*.json")]
    statuses = {path: path.stat() for path in paths}
    return {path: (status.st_mtime_ns, status.st_size) for path, status in statuses.items()}


@pytest.fixture
def then(commit, request, monkeypatch):
    """A release's recording. Today's code runs where the release did, and must leave its files as they are."""
    recording = request.getfixturevalue(commit)
    monkeypatch.setenv("XDG_CACHE_HOME", str(recording.root / "home"))
    monkeypatch.chdir(recording.root)
    before = stored(recording)
    yield recording
    after = stored(recording)
    changed = [path.name for path in after if after[path] != before.get(path)]
    assert not changed
    assert len(after) == len(before)


@pytest.fixture
def scans(monkeypatch):
    """Grows by one for each shard that is read to make an index."""
    started = []
    scan = scanning._scan

    def noted(_, each):
        started.append(each)
        return scan(_, each)

    monkeypatch.setattr(scanning, "_scan", noted)
    return started


@pytest.fixture
def empty_home(then, monkeypatch, tmp_path):
    """As on another machine: no index, header or set record is there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def each_program(*tables):
    """Runs a test for each program in these tables, and each release that has it."""
    cases = []
    for commit, release in RELEASES.items():
        for name in release.programs(*tables):
            marks = [pytest.mark.tooling] if name in records.TOOLING else []
            cases.append(pytest.param(commit, name, marks=marks))
    return pytest.mark.parametrize("commit, name", cases)


def assert_batches_alike(name, now, then, exact=False):
    assert then
    if name in records.FREE_KEYS or name in changes.FREE_KEYS:
        now = [without(batch, "key") for batch in now]
        then = [without(batch, "key") for batch in then]
    assert_alike(now, then, exact)


def assert_runs_alike(name, now, then, exact=False):
    assert_batches_alike(name, now["batches"], then["batches"], exact)
    assert_states_alike(now["state"], then["state"])
    assert_reports_alike(now["reports"], then["reports"])


@pytest.mark.parametrize("commit", RELEASES)
def test_it_stored_every_kind_of_file(then):
    paths = stored(then)
    folders = {path.parent.name for path in paths}
    assert "cache" in folders
    assert "headers" in folders
    assert "indexes" in folders
    assert ("sets" in folders) == (then.release.on_change == "continue")


@pytest.mark.parametrize("commit", RELEASES)
def test_scans_are_noticed(then, empty_home, scans):
    make = then.program("tars")
    make()
    assert len(scans) == 4


@each_program("LOADERS", "UNRESIZABLE")
def test_a_first_run_gives_its_batches_state_and_reports(then, name, empty_home):
    make = then.program(name)
    run = run_loader(make())
    assert_runs_alike(name, run, then.results["runs"][name])
    # The set in today's state is tested by continuing from it.
    if then.release.on_change == "continue" and name in then.results["resized"]:
        rest = rest_of_epoch(make(batch_size=OTHER_BATCH_SIZE), run["state"], "continue")
        assert_batches_alike(name, rest, then.results["resized"][name])


@each_program("DATASETS")
def test_the_drop_ins_items_are_the_releases(then, name):
    assert_alike(run_dataset(then.program(name)), then.results["items"][name])


@each_program("LOADERS", "UNRESIZABLE", "CACHED")
def test_a_run_that_it_saved_goes_on_from_its_indexes(then, name, scans):
    run = then.results["runs"][name]
    rest = run["batches"][SAVED_AFTER:]
    make = then.program(name)
    loader = make()
    loader.load_state_dict(run["state"])
    assert_batches_alike(name, steps(loader, len(rest)), rest)
    assert_reports_alike(reports(loader), without(run["reports"], "damaged"))
    assert not scans


@each_program("LOADERS")
def test_a_run_that_it_saved_goes_on_at_another_batch_size(then, name, scans):
    state = then.results["runs"][name]["state"]
    make = then.program(name)
    rest = rest_of_epoch(make(batch_size=OTHER_BATCH_SIZE), state, then.release.on_change)
    assert_batches_alike(name, rest, then.results["resized"][name])
    assert not scans


@each_program(*CHANGES)
def test_a_run_that_it_saved_continues_after_a_change(then, name, scans):
    released = then.results["changes"][name]
    now = run_changed(then.program(name), released["state before"])
    assert_runs_alike(name, now["run"], released["run"])
    assert_batches_alike(name, now["resized"], released["resized"])
    assert not scans


@each_program(*CHANGES)
def test_a_run_that_it_saved_in_a_changed_epoch_goes_on(then, name):
    released = then.results["changes"][name]
    state = released["run"]["state"]
    assert state["earlier"]
    rest = released["run"]["batches"][SAVED_AFTER:]
    change = then.program(name)
    loader = change.after()
    loader.load_state_dict(state)
    assert_batches_alike(name, steps(loader, len(rest)), rest)
    resized = rest_of_epoch(change.after(batch_size=OTHER_BATCH_SIZE), state, "continue")
    assert_batches_alike(name, resized, released["resized"])


def assert_continues(loader, name, released):
    loader.load_state_dict(released["state before"], on_change="continue")
    batches = released["run"]["batches"]
    assert_batches_alike(name, steps(loader, len(batches)), batches)


@each_program("STATE_IS_ENOUGH")
def test_its_state_alone_continues_on_another_machine(then, name, empty_home):
    loader = then.program(name).after()
    assert_continues(loader, name, then.results["changes"][name])


@each_program("NEEDS_SET_RECORD")
def test_the_set_records_that_it_saved_serve_another_machine(then, name, empty_home):
    released = then.results["changes"][name]
    loader = then.program(name).after()
    with pytest.raises(StateError):
        loader.load_state_dict(released["state before"], on_change="continue")
    loader.load_set_records(SET_RECORDS)
    assert_continues(loader, name, released)


@each_program("CACHED")
def test_its_caches_serve_every_sample(then, name, scans, decodes):
    scenarios.encoded_rows.clear()
    make = then.program(name)
    loader = make()
    is_encoded = name in ("latents and embeddings", "variants")
    # A crop from a cached copy is resized anew.
    assert_runs_alike(name, run_loader(loader), then.results["runs"][name], exact=name != "copies")
    assert loader.stats.samples > 0
    assert loader.stats.cached == loader.stats.samples
    assert len(decodes) <= 4 * is_encoded, "only the latents that are verified need their pictures"
    assert not loader.stats.kept
    assert sum(scenarios.encoded_rows) <= 13, "two made-up rows and four stored ones each, and the empty caption"
    assert not scans
