"""Indexing, preparing and checking on a local Ray cluster."""

import json
import sys
import types

import pytest

from loaders.errors import SettingError
from loaders.parallel.on_ray import spread_on_ray
from tests.helpers import ROOT, run_python, write_files
from tests.shards import jpeg, make, tar_bytes, write_tars

pytestmark = pytest.mark.slow


@pytest.mark.tooling
def test_ray_gives_the_same_results_although_workers_are_killed(tmp_path):
    pytest.importorskip("ray")
    data = write_tars(tmp_path / "set", 4, 40)
    write_files(data, {"bad.tar": tar_bytes({"a.jpg": jpeg(0)[:-300], "a.txt": "damaged"})})
    # Without this file, Ray asks the clouds' metadata addresses where it is, even with its reports turned off.
    home = write_files(tmp_path / "home", {"ray_bootstrap_config.yaml": "provider: {type: local}"})
    loopback_only = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(home)}
    done = run_python("-m", "tests.jobs.on_ray", data, tmp_path, path=[ROOT], **loopback_only)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads((tmp_path / "result.json").read_text()) == {"same": [True] * 6, "damaged": ["bad.tar/a.jpg"]}
    assert len(list(tmp_path.glob("killed-*"))) == 3


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingError, match="the 'ray' extra"):
        make(write_tars(tmp_path, 1), shards={"ray": "auto", "index": tmp_path / ".index"})


def test_encoders_on_a_gpu_are_refused_by_a_cluster_that_has_none(monkeypatch):
    cluster = types.SimpleNamespace(is_initialized=lambda: True, cluster_resources=lambda: {"CPU": 8})
    monkeypatch.setitem(sys.modules, "ray", cluster)
    with pytest.raises(SettingError, match="has no GPU"):
        next(spread_on_ray(max, None, [1], "auto", gpus=1))
