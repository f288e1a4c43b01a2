"""`loaders.diagnostics`, called from Python."""

import dataclasses
import json
import os
import shutil
import time

import pytest
import torch

from loaders import Loader, SyntheticData, get_data
from loaders.building.fields import FieldMaker
from loaders.cli.main import main
from loaders.diagnostics import check, describe, list_caches, measure
from loaders.errors import SettingError
from loaders.fields.field import Entry, Field
from tests.helpers import DATA, dalle_configs, write_pairs


def test_check_gives_the_commands_json_and_leaves_the_loader_alone(tmp_path, capsys):
    loader = Loader(write_pairs(tmp_path, 6, damaged={1}), 32)
    state = loader.state_dict()
    checkup = check(loader, deep=True, tiny=1, folder=tmp_path)
    main(["check", str(tmp_path), "--deep", "--tiny=1", "--json"])
    assert json.loads(capsys.readouterr().out) == {**checkup.as_dict(), "dataset": tmp_path.as_posix()}
    assert checkup.preview(rows=2)[0]["key"] == next(iter(Loader(tmp_path, 32)))["key"]
    assert loader.state_dict() == state


def test_a_finding_that_is_dropped_does_not_fail_the_check(tmp_path):
    checkup = check(Loader(write_pairs(tmp_path, 6, damaged={1}), 2), deep=True)
    assert not checkup.as_dict()["ok"]
    checkup.findings = [finding for finding in checkup.findings if finding.severity != "error"]
    assert checkup.as_dict()["ok"]


class Unknown(Field):
    """It adds an entry within an entry, and a list."""

    def entries(self, shape):
        return {("extra", "ones"): Entry((2,), torch.float32), "notes": Entry()}

    def fill(self, rows):
        rows.arrays["extra", "ones"][:] = 1


def test_check_describes_a_field_of_a_class_that_it_does_not_know(folder, monkeypatch):
    fields = FieldMaker.fields
    monkeypatch.setattr(FieldMaker, "fields", lambda *arguments: [*fields(*arguments), Unknown()])
    checkup = check(Loader(folder, 4, image_size=8), deep=True)
    report = checkup.as_dict()
    assert report["ok"]
    assert {"name": "extra.ones", "shape": [2], "dtype": "float32"} in report["entries"]
    assert {"name": "notes", "shape": None, "dtype": "list"} in report["entries"]
    assert len(checkup.preview()) == 4


def test_the_store_of_a_users_own_field_is_listed_and_removed(tmp_path):
    cache = shutil.copytree(DATA / "cache-v1" / "cache", tmp_path / "cache")
    for path in list(cache.glob("pixels-*")):
        os.utime(path, (time.time() - 7200,) * 2)
        path.rename(path.with_name(path.name.replace("pixels", "files")))
    items = [item for item in list_caches(cache)[cache] if item.kind == "files"]
    assert items
    assert all(item.count == 2 for item in items)
    assert all(item.remove(3600) for item in items)
    assert not list(cache.glob("files-*"))


def test_what_was_used_within_the_hour_stays_whatever_is_asked(folder, tmp_path):
    Loader(folder, 4, image_size=8, cache=tmp_path).prepare()
    (item,) = list_caches(tmp_path)[tmp_path]
    assert not item.is_stale(0)
    assert not item.remove(0)
    assert len(list_caches(tmp_path)[tmp_path]) == 1


def test_describe_takes_what_get_data_returns(folder):
    description = describe(get_data(dalle_configs(folder), None, 8))
    assert (description.data, description.layout, description.dataset_size) == ("files", "sidecar", 22)
    assert (description.rank, description.world_size) == (0, 1)


def test_measure_counts_samples_and_not_what_collate_fn_makes_of_them(folder):
    loader = Loader(folder, 4, image_size=8, collate_fn=lambda rows: {"packed": torch.zeros(1, len(rows))})
    measurement = measure(loader, steps=3, synthetic=True)
    assert (measurement.batch_size, measurement.samples) == (4, 12)
    assert json.loads(json.dumps(measurement._asdict()))["entries"] == {"packed": {"shape": [4], "dtype": "float32"}}


@pytest.mark.parametrize("function", [check, describe, measure])
def test_what_is_no_loader_is_refused(function):
    with pytest.raises(SettingError, match="loader must be a Loader, not list"):
        function([])


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"step_time": -1}, "step_time must be a number"),
        ({"step_python": 2}, "step_python must be a number from 0 to 1"),
        ({"step": print, "step_time": 1}, "step cannot go with step_time"),
        ({"step": print}, "^step compares real data with synthetic"),
    ],
)
def test_bad_arguments_of_measure(arguments, words):
    with pytest.raises(SettingError, match=words):
        measure(Loader(SyntheticData(), 2, image_size=8), **arguments)


@pytest.mark.parametrize("name", ["deep", "tiny", "validation", "workers"])
def test_bad_arguments_of_check(folder, name):
    with pytest.raises(SettingError, match=f"^{name} must be"):
        check(Loader(folder, 2), **{name: -1})


@dataclasses.dataclass
class Collated:
    pixels: torch.Tensor


@pytest.mark.parametrize(
    "collate, names",
    [
        (lambda rows: Collated(rows[0]["image"]), ["0"]),
        (lambda rows: {7: rows[0]["image"]}, ["7"]),
        (lambda rows: (rows[0]["image"],) * 3, ["0", "1", "2"]),
    ],
)
def test_whatever_a_collate_fn_returns_can_be_measured(folder, collate, names):
    assert list(measure(Loader(folder, 2, image_size=8, collate_fn=collate), steps=2).entries) == names


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda loader: measure(loader, 5), "a number of steps is steps="),
        (lambda loader: measure(loader, step_python=0.5), "so give that too"),
        (lambda loader: check(loader, folder="no such folder"), "does not exist"),
    ],
)
def test_a_slip_in_the_arguments_is_refused(folder, call, message):
    with pytest.raises(SettingError, match=message):
        call(Loader(folder, 2, image_size=8))
