"""Loopback servers that imitate Google Cloud Storage, and an S3 that throttles."""

import http.client
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

GCS_BUCKET = "bucket"
GCS_OBJECT_PATH = re.compile(
    rf"(?:/download)?/storage/v1/b/{GCS_BUCKET}/o/([^/]+)(?:/rewriteTo/b/{GCS_BUCKET}/o/(.+))?"
)


class RequestHandler(BaseHTTPRequestHandler):
    """Passes each request to `build_response`, which returns a status, headers and a body."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk_size := int(self.rfile.readline(), 16):
            body += self.rfile.read(chunk_size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def handle_request(self):
        status, headers, body = self.build_response(self.read_body())
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.handle_request
        raise AttributeError(name)


class GcsHandler(RequestHandler):
    """The part of the JSON API that PyArrow uses, for the objects in `server.objects`."""

    def build_response(self, body):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/upload/"):
            session_path = f"/sessions/{len(self.server.uploads)}-{threading.get_ident()}"
            self.server.uploads[session_path] = query.get("name") or json.loads(body)["name"]
            return 200, {"Location": f"http://{self.headers['Host']}{session_path}"}, b"{}"
        if name := self.server.uploads.get(url.path):
            self.server.objects[name] = body
            return encode_json(describe_object(name, body))
        if url.path.endswith(f"/b/{GCS_BUCKET}"):
            return encode_json({"name": GCS_BUCKET})
        if url.path.endswith(f"/b/{GCS_BUCKET}/o"):
            return encode_json(self.list_objects(query))
        return self.access_object(*GCS_OBJECT_PATH.fullmatch(url.path).groups(), query)

    def list_objects(self, query):
        prefix = query.get("prefix", "")
        items = []
        prefixes = set()
        for name, content in sorted(self.server.objects.copy().items()):
            if not name.startswith(prefix):
                continue
            child, separator, remainder = name.removeprefix(prefix).partition("/")
            if "delimiter" in query and separator:
                prefixes.add(f"{prefix}{child}/")
                if remainder or query.get("includeTrailingDelimiter") != "true":
                    continue
            items.append(describe_object(name, content))
        return {"items": items, "prefixes": sorted(prefixes)}

    def access_object(self, quoted_name, quoted_copy_name, query):
        name = unquote(quoted_name)
        content = self.server.objects.get(name)
        if content is None:
            return encode_json({"error": {"code": 404, "message": "No such object"}}, status=404)
        if quoted_copy_name:
            self.server.objects[unquote(quoted_copy_name)] = content
            return encode_json({"done": True, "resource": describe_object(unquote(quoted_copy_name), content)})
        if self.command == "DELETE":
            self.server.objects.pop(name, None)
            return 204, {}, b""
        if query.get("alt") != "media":
            return encode_json(describe_object(name, content))
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        return 200, {}, content[int(first) : int(last or len(content)) + 1]


class ThrottlingHandler(RequestHandler):
    """Forwards to the S3 server at `server.upstream_port`, unless `server.is_throttled` is true for the method."""

    def build_response(self, body):
        self.server.methods.append(self.command)
        if self.server.is_throttled(self.command):
            return 503, {}, b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=10)
        try:
            omitted_names = ("expect", "transfer-encoding", "content-length")
            headers = {name: value for name, value in self.headers.items() if name.lower() not in omitted_names}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, {name.title(): value for name, value in response.getheaders()}, response.read()
        finally:
            connection.close()


def describe_object(name, content):
    return {"bucket": GCS_BUCKET, "name": name, "size": str(len(content)), "generation": "1"}


def encode_json(value, status=200):
    return status, {}, json.dumps(value).encode()


@contextmanager
def run_server(handler_class, **attributes):
    """Run a server with `handler_class` and `attributes` in a thread."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_gcs_server():
    """Yield the port of a `GcsHandler` in another process, because PyArrow holds the GIL during some requests."""
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


if __name__ == "__main__":
    with run_server(GcsHandler, objects={}, uploads={}) as gcs_server:
        print(gcs_server.server_port, flush=True)
        sys.stdin.read()  # until the parent closes it or exits
