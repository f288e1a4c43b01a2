"""One file on loopback, with just enough of the web's, S3's, Google's and Hugging Face's interfaces to read it."""

import http.server
import json
import threading


def serve(name, data):
    """Returns its address, and a list that gains the length of each range that is sent."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            described = {"name": name, "bucket": "data", "size": len(data), "etag": "1"}
            if path.startswith("/storage/"):
                self.reply(200, described if path.endswith(name) else {"items": []})
            elif "/paths-info/" in path or "/tree/" in path:
                self.reply(200, [{"type": "file", "path": name, "size": len(data), "oid": "1"}])
            elif path.startswith("/api/"):
                self.reply(200, {"id": "tests/data"})
            elif "Range" in self.headers:
                first, last = map(int, self.headers["Range"].partition("=")[2].split("-"))
                sent.append(len(data[first : last + 1]))
                self.reply(206, data[first : last + 1])
            else:
                self.reply(200, data)

        do_HEAD = do_POST = do_GET

        def reply(self, status, body):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}", sent
