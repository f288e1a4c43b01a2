import importlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from loaders import native
from loaders.fields import layer
from loaders.sources import table
from loaders.storage import files
from tests.helpers import DOUBLE, using_routines, write_pairs

# `routines` only sets a variable, so one setting of it serves all of a test's examples.
SHARED_FIXTURES = [HealthCheck.function_scoped_fixture]
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=SHARED_FIXTURES
)
settings.load_profile("quick")


def _real_poptorch_imports():
    try:
        importlib.import_module("poptorch")
    except (ImportError, AssertionError):
        return False
    return True


def pytest_report_header():
    return f"poptorch: {'the real module' if _real_poptorch_imports() else 'the double in tests/double'}"


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail any skipped test but those that need a GPU")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    _fail_if_skipped((yield).get_result(), item, is_expected=bool(item.get_closest_marker("cuda")))


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    _fail_if_skipped((yield).get_result(), collector, is_expected=False)


def _fail_if_skipped(report, node, is_expected):
    if report.skipped and node.config.getoption("--strict-skips") and not is_expected:
        report.outcome, report.longrepr = "failed", f"an unexpected skip: {report.longrepr}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def poptorch():
    if not _real_poptorch_imports():
        sys.path.append(str(DOUBLE))
    return importlib.import_module("poptorch")


@pytest.fixture
def no_poptorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """22 pairs, shared: do not change them."""
    return write_pairs(tmp_path_factory.mktemp("pairs"), 22)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the sample photos are not beside this checkout, in ../shared/data")
    return path


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, cache_home):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    for name in ("RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    native.load()


@pytest.fixture(params=["auto", "off"], ids=["kernel", "no kernel"])
def routines(request):
    with using_routines(request.param):
        yield request.param


@pytest.fixture
def no_kernel():
    """Files are then read in Python, where a test can get in between."""
    with using_routines("off"):
        yield


@pytest.fixture
def reads(monkeypatch):
    """The paths of the picture files that this process reads."""
    paths, read = [], table.try_reading
    monkeypatch.setattr(table, "try_reading", lambda some, limit: (paths.extend(some), read(some, limit))[1])
    return paths


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so a cache relies on their status, as it does for a real dataset."""
    monkeypatch.setattr(files, "_SETTLED_NANOSECONDS", 0)


@pytest.fixture
def public():
    """A folder that everyone can enter, unlike pytest's own, and the usual umask."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(umask)


@pytest.fixture
def decodes(monkeypatch):
    """Grows by one for each picture that this process decodes."""
    started, open_groups = [], layer.Layer.open

    def counting(*arguments):
        for group in open_groups(*arguments):
            started.extend(group.members)
            yield group

    monkeypatch.setattr(layer.Layer, "open", counting)
    return started
