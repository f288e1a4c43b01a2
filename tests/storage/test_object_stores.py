"""Against SeaweedFS, which the tests start on loopback."""

import json
import logging
import shutil
import sys
import threading

import fsspec.registry  # noqa: F401
import pytest

from loaders import Shards, Source
from loaders.cli.main import main
from loaders.errors import DatasetError, SettingError, StorageError
from loaders.storage import remote
from tests.helpers import assert_resumes_at_every_step, epochs, rows, valid_rows, write_files
from tests.servers import KEY, SECRET, OneEpoch, Proxy, SeaweedFs, storage_options
from tests.shards import BUCKETS, make, numbers_in, sample_members, tar_bytes, write_parquet, write_tars

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed on the PATH"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries under test are ours
        server = SeaweedFs(tmp_path_factory.mktemp("server"))
        yield server
        server.stop()


@pytest.fixture(scope="module", params=["tars", "parquet"])
def data(request, server, tmp_path_factory):
    """The local folder, and the URL of its copy."""
    folder = tmp_path_factory.mktemp(request.param)
    write_tars(folder, 6, 40, scale=2) if request.param == "tars" else write_parquet(folder, 6, 40, 10)
    return folder, server.upload(folder, request.param)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.01,) * 8)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def through(proxy, url, batch_size=8, shards=(), **changes):
    return make(url, batch_size, {"storage": storage_options(proxy.port), **dict(shards)}, **changes)


@pytest.mark.parametrize(
    "shards, changes",
    [
        ({}, {"buckets": BUCKETS}),
        ({"spool_size": "60kB"}, {}),
        ({}, {"processes": True}),
        ({"spool": "/dev/null/x"}, {}),
    ],
)
def test_batches_equal_those_from_the_local_copy(data, proxy, shards, changes):
    assert epochs(through(proxy, data[1], shards=shards, **changes), 2) == epochs(make(data[0], 8, **changes), 2)


def test_patterns_and_missing_things(data, proxy):
    ending = next(data[0].iterdir()).suffix
    assert numbers_in(through(proxy, f"{data[1]}/00[01]{ending}")) == list(range(80))
    loader = through(proxy, f"{data[1]}/{{005..006}}{ending}")
    assert numbers_in(loader) == list(range(200, 240))
    assert len(loader.skipped) == 1
    for url in (f"{data[1]}/x{ending}", f"{data[1]}-not/"):
        with pytest.raises(DatasetError, match="does not exist|has no .tar"):
            through(proxy, url)


def test_resume_is_elastic_and_moves_between_the_store_and_a_disk(data, proxy):
    local = make(data[0], 60, buckets=BUCKETS)
    assert_resumes_at_every_step(local, lambda: through(proxy, data[1], 60, buckets=BUCKETS), 1)
    next(iter(local))
    state = local.state_dict()
    parts = []
    for rank in range(3):
        loader = through(proxy, data[1], 20, buckets=BUCKETS, rank=rank, world_size=3)
        loader.load_state_dict(state)
        parts.append(epochs(loader))
    local.load_state_dict(state)
    assert valid_rows([sum(step, []) for step in zip(*parts)]) == valid_rows(epochs(local))


@pytest.mark.parametrize("changes", [{}, {"processes": True}])
def test_reads_are_merged_and_ranks_fetch_little_twice(data, proxy, changes):
    ranks = [
        through(proxy, data[1], rank=rank, world_size=4, batch_size=2, device=OneEpoch(), **changes)
        for rank in range(4)
    ]
    proxy.sent.clear()
    assert sorted(sum(map(numbers_in, ranks), [])) == list(range(240))
    dataset = sum(path.stat().st_size for path in data[0].iterdir())
    footers = [size for size in proxy.sent if size == 65536]  # large beside these small shards
    assert len(proxy.sent) - len(footers) <= 40
    assert dataset / 2 < sum(proxy.sent) - sum(footers) <= 1.2 * dataset


def test_later_epochs_come_from_the_disk_cache_or_the_pixel_cache(data, proxy, tmp_path):
    loader = through(proxy, data[1], cache=tmp_path)
    epochs(loader)
    plain = through(proxy, data[1])
    fresh = through(proxy, data[1], cache=tmp_path, seed=1)
    epochs(plain)
    proxy.sent.clear()
    assert len(epochs(plain) + epochs(fresh)) == 60
    assert not proxy.sent


def test_faults_are_retried_and_change_nothing(data, proxy, hasty, tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", "1")
    kinds = [500, "short", 503, "reset", 429, "stall", 502]
    proxy.fault = lambda number: kinds[number // 3 % len(kinds)] if number % 3 == 0 else None
    shards = {"index": tmp_path, "spool_size": "300kB"}
    loader = through(proxy, data[1], shards=shards)
    kinds.append("garbled")  # once there is an index to check it against
    assert epochs(loader, 2) == epochs(make(data[0], 8), 2)
    assert {500, 503, 429, "reset", "stall"} <= set(proxy.faults)


def test_a_server_restart_changes_nothing(server, data, proxy):
    loader = through(proxy, data[1], shards={"spool_size": "100kB"})
    found = []
    for batch in loader:
        if len(found) == 3:
            server.stop()
            restart = threading.Timer(1, server.start)
            restart.start()
        found.append(rows(batch))
    assert server._process.poll() is None
    assert found == epochs(make(data[0], 8))
    restart.join()


@pytest.mark.parametrize(
    "fault, words", [(500, "after 9 tries"), ("short", "after 9 tries: .*got"), (403, "PermissionError")]
)
def test_a_lasting_fault_is_raised_with_the_shards_name(data, proxy, hasty, fault, words):
    loader = through(proxy, data[1])
    proxy.fault = lambda number: fault
    with pytest.raises(StorageError, match=rf"cannot read {data[1]}/00\d\.\w+.*{words}"):
        epochs(loader)
    assert not loader.damaged
    assert loader.state_dict()["step"] == 0
    proxy.fault = lambda number: None
    assert epochs(loader) == epochs(make(data[0], 8))


def test_a_fault_while_indexing_is_not_taken_for_damage(data, proxy, hasty, tmp_path):
    proxy.fault = lambda number: 500 if number > 4 else None
    with pytest.raises(StorageError, match="cannot read"):
        through(proxy, data[1], shards={"index": tmp_path})
    proxy.fault = lambda number: None
    assert numbers_in(through(proxy, data[1], shards={"index": tmp_path})) == list(range(240))


def test_a_forked_worker_fetches_its_own_substitutes(server, proxy, tmp_path):
    members = dict(sample_members(range(12)))
    write_files(tmp_path, {"a.tar": tar_bytes({**members, "00003.jpg": members["00003.jpg"][:-300]})})
    loader = through(proxy, server.upload(tmp_path, "damaged"), 1, processes=True)
    assert epochs(loader, 3) == epochs(make(tmp_path, 1), 3)
    assert list(loader.damaged) == ["a.tar/00003.jpg"]


def test_a_replaced_object_is_noticed(server, proxy, tmp_path):
    url = server.upload(write_tars(tmp_path / "old", 1, 6), "changing")
    running = through(proxy, url)
    server.upload(write_tars(tmp_path / "new", 1, 9, scale=2), "changing")
    with pytest.raises(StorageError, match="000.tar has changed"):
        epochs(running)
    assert numbers_in(through(proxy, url)) == list(range(9))


def test_keys_and_signed_urls_reach_no_log_index_state_or_error(server, data, proxy, hasty, tmp_path, caplog, capsys):
    import s3fs

    path = min(data[0].iterdir())
    signer = s3fs.S3FileSystem(**storage_options(proxy.port), config_kwargs={"signature_version": "s3v4"})
    signed = signer.sign(f"{data[1]}/{path.name}")
    signature = signed.rpartition("=")[2]
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "fsspec.http")
    loaders = [make(signed, 8, {"index": tmp_path}), through(proxy, data[1], shards={"index": tmp_path})]
    assert epochs(loaders[0]) == epochs(make(path, 8))
    seen = [repr(Source(signed, shards=Shards(storage=storage_options(1)))), repr(Shards(storage=storage_options(1)))]
    seen += [json.dumps(each.state_dict()) + repr((each.sources, each.skipped)) for each in loaders]
    assert main(["check", signed, "--json"]) == main(["--input-folder", signed, "--device=cpu", "--json"]) == 0
    unread = make(signed, 8, {"index": tmp_path})
    proxy.fault = lambda number: 500
    for fail in (lambda: epochs(unread), lambda: epochs(loaders[1]), lambda: make(signed)):
        with pytest.raises(StorageError, match="cannot read") as caught:
            fail()
        seen += [str(caught.value), repr(caught.value.__cause__), repr(caught.value.__context__)]
    seen += [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    everything = " ".join([*seen, caplog.text, *capsys.readouterr()])
    assert path.name in caplog.text
    assert not [secret for secret in (KEY, SECRET, signature) if secret in everything]


@pytest.mark.parametrize("scheme, module, extra", [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "_registry", {})
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(SettingError, match=f"the '{extra}' extra"):
        make(f"{scheme}://data/shards")
