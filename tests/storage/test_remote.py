"""Real drivers against small servers on loopback that answer as the Hub, S3 or a web server would."""

import base64
import contextlib
import email.utils
import json
import logging
import re
import time
import urllib.parse

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from loaders.errors import SettingError, StorageError
from loaders.sources.shards.older_parts import stamps_by_version
from loaders.storage import remote
from loaders.storage.shard_file import ShardFile
from loaders.storage.urls import without_secrets
from tests.servers import KEY, SECRET, Scripted, storage_options
from tests.shards import make, numbers_in, write_tars


@pytest.fixture
def serve(monkeypatch):
    for name, value in {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as servers:
        yield lambda answer: servers.enter_context(Scripted(answer))


@pytest.fixture
def slept(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def ranged(data, headers):
    start, stop = map(int, headers["Range"].partition("=")[2].split("-"))
    return 206, {}, data[start : stop + 1]


@pytest.fixture
def hub(serve, tmp_path):
    """`hub.refuse(path)` may give another reply."""
    pytest.importorskip("huggingface_hub")
    files = {path.name: path.read_bytes() for path in write_tars(tmp_path, 20, 1).iterdir()}
    tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]

    def answer(path, headers):
        if refusal := server.refuse(path):
            return refusal
        if "/resolve/" in path:
            return ranged(files[path.rpartition("/")[2]], headers)
        return 200, {}, json.dumps(tree if "/tree/" in path else {"id": "us/set"}).encode()

    server = serve(answer)
    server.refuse = lambda path: None
    storage = {"endpoint": server.address, "token": "dummy"}
    server.open = lambda tail: make(
        f"hf://datasets/us/set{tail}", shards={"storage": storage, "index": tmp_path / "index"}
    )
    return server


@pytest.mark.tooling
def test_a_brace_pattern_lists_the_hub_once(hub):
    loader = hub.open("/{000..020}.tar")
    assert sum(path.startswith("/api/") for path in hub.asked) == 2
    assert numbers_in(loader) == list(range(20))
    assert [name for name, _ in loader.skipped] == ["020.tar"]


@pytest.mark.tooling
@pytest.mark.parametrize("tail", ["", "/000.tar", "/*.tar"])
@pytest.mark.parametrize(
    "where, status, code, words",
    [
        ("/resolve/", 403, "GatedRepo", "gated"),
        ("/", 401, "RepoNotFound", "private"),
        ("/", 404, "RepoNotFound", "private"),
    ],
)
def test_the_hubs_refusal_is_passed_on_at_once(hub, slept, tail, where, status, code, words):
    hub.refuse = lambda path: where in path and (status, {"X-Error-Code": code}, b"{}")
    with pytest.raises(StorageError, match=f"cannot read hf://datasets/us/set.*{words}"):
        hub.open(tail)
    assert not slept


@pytest.mark.tooling
def test_the_hubs_window_is_waited_out(hub, slept):
    hub.refuse = lambda path: sum(slept) < 280 and (429, {"RateLimit": '"api";r=0;t=280'}, b"{}")
    assert len(hub.open("/000.tar")) == 1
    assert 280 <= sum(slept) < 282


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_waiting_as_asked_uses_up_no_try(serve, slept, caplog, status, as_date):
    def answer(path, headers):
        after = email.utils.formatdate(time.time() + 30, usegmt=True) if as_date else "30"
        return (status, {"Retry-After": after}, b"") if len(server.asked) <= 12 else ranged(b"content", headers)

    server = serve(answer)
    url = f"{server.address}/a.tar"
    assert remote.Remote(url, {}).read(url, 1, 4) == b"ont"
    assert 12 * 25 < sum(slept) <= 12 * 31
    assert caplog.text.count("is throttling") == 1


@pytest.mark.parametrize("after, most", [("86400", 0), ("200", 900), ("soon", 100), ("0", 100)])
def test_endless_throttling_is_an_error(serve, slept, after, most):
    url = serve(lambda *_: (429, {"Retry-After": after}, b"")).address + "/a.tar"
    with pytest.raises(StorageError, match="cannot read .*a.tar.*429"):
        remote.Remote(url, {}).read(url, 0, 4)
    assert sum(slept) <= most


def test_the_timeout_is_for_each_page_of_a_listing(serve, monkeypatch):
    def answer(path, _):
        page = int(dict(urllib.parse.parse_qsl(path.partition("?")[2])).get("continuation-token", 0))
        time.sleep(1.5 if len(server.asked) == 2 else 0.1)
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page + 1}</NextContinuationToken>" * (page < 7)
        item = f"<Contents><Key>set/{page}.tar</Key><Size>5</Size><ETag>tag</ETag></Contents>"
        return 200, {}, f"<ListBucketResult>{more}{item}</ListBucketResult>".encode()

    server = serve(answer)
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", "0.5")
    monkeypatch.setattr(remote, "RETRY_DELAYS", ())
    found = remote.Remote("s3://data/set", storage_options(server.server_port)).listing("s3://data/set", False)
    assert found == {f"s3://data/set/{page}.tar": (5, "tag") for page in range(8)}
    assert server.asked[1] == server.asked[2], "the page that stalled is asked for again"


class Hosted(MemoryFileSystem):
    """As for HDFS or SFTP, a URL names the host, and a path does not. As on GCS, objects have an etag and a hash."""

    protocol = "hosted"
    store = {}
    pseudo_dirs = [""]
    etag = "first"

    def __init__(self, host, **options):
        super().__init__(**options)
        assert host == "there"

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": urllib.parse.urlsplit(url).hostname}

    @classmethod
    def _strip_protocol(cls, path):
        return urllib.parse.urlsplit(path).path.rstrip("/")

    def info(self, path, **options):
        return {**super().info(path), "etag": self.etag, "md5Hash": "hash"}


@pytest.fixture
def hosted(tmp_path, monkeypatch):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    monkeypatch.setattr(Hosted, "store", {})
    Hosted("there").pipe({f"/set/{path.name}": path.read_bytes() for path in write_tars(tmp_path, 2, 2).iterdir()})
    return "hosted://there/set"


@pytest.mark.parametrize("tail", ["", "/", "/0*.tar", "/{000..001}.tar"])
def test_a_host_in_the_url_is_kept(hosted, tail):
    keys = sorted(key for batch in make(hosted + tail) for key in batch["key"])
    assert [key.partition("/")[0] for key in keys] == ["000.tar"] * 2 + ["001.tar"] * 2


def test_an_object_is_known_by_its_hash_and_to_version_1_by_its_etag(hosted, monkeypatch):
    def stamps():
        store = remote.Remote(hosted, {})
        url = f"{hosted}/000.tar"
        shard = ShardFile("000.tar", url, *store.describe(url), store)
        return stamps_by_version(shard, shard.stamps())

    before = stamps()
    monkeypatch.setattr(Hosted, "etag", "second")
    assert [stamp.split()[2] for stamp in (*before, *stamps())] == ["first", "hash", "second", "hash"]


@pytest.fixture
def configure(monkeypatch):
    """Sets fsspec's configuration for a protocol, as its files and variables do."""
    return lambda protocol, **options: monkeypatch.setitem(fsspec.config.conf, protocol, options)


@pytest.mark.parametrize("own, timeout", [({}, 2), ({"read_timeout": 40}, 40)])
def test_fsspecs_configuration_reaches_the_request(serve, configure, monkeypatch, own, timeout):
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", "2")
    server = serve(lambda _, headers: ranged(headers["User-Agent"].encode()[-6:], headers))
    configure("s3", config_kwargs={"user_agent_extra": "marked", **own}, **storage_options(server.server_port))
    store = remote.Remote("s3a://data/a.tar", {})
    assert store.read("s3a://data/a.tar", 0, 6) == b"marked"
    assert store._connect().driver.s3.meta.config.read_timeout == timeout


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("place", ["options", "fsspec", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_the_endpoint_in_use_decides_what_is_encrypted(serve, configure, monkeypatch, place, scheme):
    endpoint = serve(None).address.replace("http", scheme)
    options = {"key": KEY, "secret": SECRET}
    if place == "options":
        options["endpoint_url"] = endpoint
        monkeypatch.setenv("AWS_ENDPOINT_URL", serve(None).address)
    elif place == "fsspec":
        configure("s3", client_kwargs={"endpoint_url": endpoint})
    else:
        monkeypatch.setenv(place, endpoint)
    assert remote.Remote("s3://data/a.tar", options).is_encrypted == (scheme == "https")


@pytest.mark.tooling
def test_a_hub_on_plain_http_is_not_encrypted(hub, configure):
    configure("hf", endpoint=hub.address, token="dummy")
    assert not remote.Remote("hf://datasets/us/set", {}).is_encrypted


def test_a_configured_secret_stays_out_of_errors(serve, configure):
    reply = f"<Error><Code>AccessDenied</Code><Message>no {KEY} with {SECRET} here</Message></Error>".encode()
    configure("s3", **storage_options(serve(lambda *_: (403, {}, reply)).server_port))
    with pytest.raises(StorageError, match=r"no \.\.\. with \.\.\. here"):
        remote.Remote("s3://data/a.tar", {}).read("s3://data/a.tar", 0, 4)


ODD_SECRETS = ["Xq7/Zk9", "/Xq7Zk9/", "Xq7?Zk9", "Xq7#Zk9", "Xq7 Zk9", "Xq7:/Zk9", "Xq7@Zk9", "Xq7/+@Zk9", "Xq7[/Zk9"]


@pytest.mark.parametrize("secret", [*ODD_SECRETS, "Xq7@a/Zk9", "Xq7%2FZk9", "Xq7=ab://Zk9", "Xq7'\"/Zk9"])
@pytest.mark.parametrize("user", ["me", "me@example.org"])
@pytest.mark.parametrize(
    "url", ["s3://bucket", "s3://bucket/{0..9}.tar", "https://example.org/a@b/c.tar", "sftp://host:22/a@b.tar"]
)
def test_a_login_is_hidden_whatever_it_holds(url, user, secret):
    assert without_secrets(url.replace("://", f"://{user}:{secret}@")) == url


@pytest.mark.parametrize(
    "text, shown",
    [
        ("s3://key:123/abc@bucket/a.tar", "s3://bucket/a.tar"),
        ("http://me:123/abc@host:80/a.tar", "http://host:80/a.tar"),
        ("https://me:123/abc@example.org/a.tar", "https://example.org/a.tar"),
        ("http://me:1234567/abc@host/a.tar", "http://host/a.tar"),
        ("http://token@host/a@b.tar", "http://host/a@b.tar"),
        ("http://host:80/a.tar?to=me@there:80/b", "http://host:80/a.tar"),
        ("from 'http://a:b/c@one/x',ftp://d:e/f@two to me@three", "from 'http://one/x',ftp://two to me@three"),
    ],
)
def test_where_a_login_ends(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize(
    "url",
    [
        "http://host:8080/a@b.tar",
        "http://data.example.org:8080/me@example.org/a.tar",
        "http://host:8080/set@v1.2/a.tar",
        "http://[::1]:8080/a@b/c.tar",
        "http://host:{80..81}/a@b/c.tar",
        "hf://datasets/org/name@refs/convert/parquet/a.parquet",
        "s3://bucket/12:30@site:1/a.tar",
        "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/set/a@b.tar",
        "file:///C:/a@b/c.tar",
    ],
)
def test_an_at_sign_in_a_path_is_no_login(url):
    assert without_secrets(url) == url
    assert without_secrets(f"see {url} now") == f"see {url} now"


@pytest.mark.parametrize("secret", ODD_SECRETS)
def test_an_odd_login_reaches_the_server_and_nothing_else(serve, slept, tmp_path, caplog, secret):
    data = (write_tars(tmp_path / "set", 1, 4) / "000.tar").read_bytes()
    login = "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()

    def answer(path, headers):
        if headers["Authorization"] != login or path != "/000.tar":
            return 500, {}, b""
        return ranged(data, headers) if "Range" in headers else (200, {}, data)

    caplog.set_level(logging.DEBUG)
    folder = serve(answer).address.replace("://", f"://me:{secret}@")
    loader = make(f"{folder}/000.tar", shards={"index": tmp_path / "index"})
    assert numbers_in(loader) == list(range(4))
    with pytest.raises(StorageError, match="cannot read http://127.0.0.1") as caught:
        make(f"{folder}/001.tar")
    seen = [str(caught.value), caplog.text, json.dumps(loader.state_dict()), repr(loader.sources)]
    seen += [path.read_bytes().decode("latin-1") for path in (tmp_path / "index").rglob("*") if path.is_file()]
    assert not re.search("Xq7|Zk9", " ".join(seen))


def test_an_object_store_refuses_a_login_without_showing_it(serve):
    with pytest.raises(SettingError, match=r"^cannot open s3://data/a.tar: s3:// takes no login .*Shards\(storage="):
        make("s3://key:Xq7/Zk9@data/a.tar", shards={"storage": storage_options(serve(None).server_port)})


def test_a_driver_that_quotes_a_part_of_the_login_is_censored(hosted, monkeypatch):
    monkeypatch.setattr(Hosted, "_get_kwargs_from_urls", lambda url: {"port": urllib.parse.urlsplit(url).port})
    with pytest.raises(SettingError, match="cannot open hosted://") as caught:
        make(hosted.replace("://", "://me:Xq7/Zk9@"))
    assert not re.search("Xq7|Zk9", str(caught.value))
