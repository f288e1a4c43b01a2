"""Forks, a small /dev/shm, and a home that cannot be written."""

import multiprocessing
import os
import shutil
import tempfile

import pytest

from loaders import Loader, demo_folder
from loaders.errors import SettingError, StorageError
from loaders.storage.user_cache import cache_folder
from tests.helpers import DOUBLE, ROOT, epochs, run_python
from tests.shards import write_parquet, write_tars

pytestmark = pytest.mark.slow


def test_parent_and_child_both_go_on_after_a_fork(folder, tmp_path):
    done = run_python("-m", "tests.jobs.forked", folder, write_parquet(tmp_path / "set", 2), tmp_path / "cache")
    assert done.stdout.split() == ["True"] * 10, done.stderr


def test_a_daemon_process_is_told_to_use_threads(folder, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(SettingError, match="use worker threads"):
        list(Loader(folder, 4, processes=True))


def test_in_a_container_with_64_mb_of_shared_memory_and_a_read_only_home(folder, tmp_path):
    home, scratch = tmp_path / "home", tempfile.mkdtemp()  # short, since sockets are made there
    home.mkdir()
    mounts = 'mount -n -t tmpfs -o size=64m none /dev/shm && mount -n -t tmpfs -o ro none "$HOME" && exec "$@"'
    container = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), "sh", "-c", mounts, "sh"]
    variables = {"HOME": str(home), "XDG_CACHE_HOME": "", "TMPDIR": scratch}
    try:
        if not shutil.which("unshare") or run_python("-c", "", within=container, **variables).returncode:
            pytest.skip("needs to mount file systems in a namespace of its own")
        arguments = ["-m", "tests.jobs.confined", folder, write_tars(tmp_path / "shards", 2)]
        done = run_python(*arguments, within=container, path=[ROOT, DOUBLE], **variables)
    finally:
        shutil.rmtree(scratch)
    assert done.stdout.endswith("[0, 0, 0, 2, 0, 0, 0]\n"), done.stderr
    assert done.stderr.count("\n") == 1
    assert "/dev/shm has 64.0 MiB free" in done.stderr


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"text-image-loaders-{os.geteuid()}"


def test_the_temporary_folder_stands_in_for_the_cache(homeless, tmp_path):
    assert len(epochs(Loader(write_tars(tmp_path / "set", 1), 5, image_size=8))) == 2
    assert (homeless / "indexes").is_dir()
    assert homeless.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["link", "open to all"])
def test_a_stand_in_that_others_could_write_is_not_used(homeless, tmp_path, fault):
    if fault == "link":
        homeless.symlink_to(tmp_path)
    else:
        homeless.mkdir()
        homeless.chmod(0o777)
    assert cache_folder() != homeless
    with pytest.raises(StorageError, match="set XDG_CACHE_HOME"):
        demo_folder()
