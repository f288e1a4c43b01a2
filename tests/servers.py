"""A real S3 server, a proxy that counts, delays and spoils its replies, and a scripted one. All are on loopback."""

import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading
import time

from loaders.devices.cpu import HostDevice

KEY = "dummy-access-key"
SECRET = "dummy-secret-key"


def storage_options(port):
    """Returns s3fs's options for a server on loopback. With keys and a region given, it looks for neither."""
    client = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
    return {"key": KEY, "secret": SECRET, "client_kwargs": client}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class SeaweedFs:
    """An S3 server that keeps its data in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names))))
        self.port = self._ports["s3.port"]
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.start()

    def start(self):
        flags = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            **self._ports,
        }
        flags.update({"s3": "true", "s3.config": self.folder / "s3.json", "s3.port.iceberg": 0, "master.peers": "none"})
        flags.update({"master.telemetry": "false", "master.volumeSizeLimitMB": 1024, "volume.max": 20})
        flags.update({"volume.preStopSeconds": 0, "volume.minFreeSpace": "1MiB"})
        with open(self.folder / "log", "ab") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        self.stop()
        raise RuntimeError((self.folder / "log").read_text()[-3000:])

    def stop(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        import s3fs

        return s3fs.S3FileSystem(skip_instance_cache=True, **storage_options(self.port))

    def upload(self, folder, prefix):
        client = self.client()
        if not client.exists("data"):
            client.mkdir("data")
        for path in sorted(folder.iterdir()):
            client.put_file(str(path), f"data/{prefix}/{path.name}")
        return f"s3://data/{prefix}"


class Proxy(http.server.ThreadingHTTPServer):
    """Relays requests to the port `upstream`.

    `fault(number)` may name what goes wrong with a request: a status, "short", "garbled", "reset" or "stall".
    """

    request_queue_size = 128

    def __init__(self, upstream, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = upstream
        self.delay = delay
        self.port = self.server_address[1]
        self.fault = lambda number: None
        self.sent = []  # the length of each reply
        self.faults = []
        self.count = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        proxy.count += 1
        fault = proxy.fault(proxy.count)
        if fault in ("short", "garbled") and "Range" not in self.headers:
            fault = None
        if fault:
            proxy.faults.append(fault)
        time.sleep(proxy.delay)
        if fault == "stall":
            time.sleep(2)
        if fault in ("reset", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            code = {503: "SlowDown", 429: "TooManyRequests", 403: "AccessDenied"}.get(fault, "InternalError")
            body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            self._reply(fault, {"Content-Length": len(body)}, body)
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as upstream:
                upstream.request(self.command, self.path, headers=dict(self.headers))
                reply = upstream.getresponse()
                body = reply.read()
                headers = dict(reply.getheaders())
            if headers.pop("Transfer-Encoding", None) or fault == "short":  # a short reply that looks complete
                body = body[: len(body) // 2] if fault == "short" else body
                headers["Content-Length"] = len(body)
            proxy.sent.append(len(body))
            self._reply(reply.status, headers, body[::-1] if fault == "garbled" else body)

    do_HEAD = do_GET

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Scripted(Proxy):
    """A server for which `answer(path, headers)` gives each reply's status, headers and body."""

    def __init__(self, answer):
        super().__init__(None)
        self.RequestHandlerClass = _Answer
        self.answer = answer
        self.asked = []
        self.address = f"http://127.0.0.1:{self.port}"


class _Answer(_Relay):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = self.server.answer(self.path, self.headers)
        self._reply(status, {**headers, "Content-Length": len(body)}, body)

    do_HEAD = do_GET


class OneEpoch(HostDevice):
    """A device that does not prefetch the next epoch, so that requests can be counted for one epoch alone."""

    def _stream(self, feed, start):
        return feed.fill(feed.slots(start))
