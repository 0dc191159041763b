"""S3 and GCS servers on loopback, which record their requests and fail those that a test chooses."""

import gzip
import json
import logging
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
from gcp_storage_emulator import server as gcs_server
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.storage import Storage
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "a-secret-that-must-not-leak"


def match_no_request(method, path):
    return False


class Bucket:
    """`should_fail(method, path)` decides which requests get a 500, and `should_deny` which get a 403.

    Only GCS has `encoded_objects`: the gzip stream of each key that is stored with `Content-Encoding: gzip`.
    """

    def __init__(self, scheme):
        self.name = uuid.uuid4().hex
        self.url = f"{scheme}://{self.name}"
        self.endpoint = None
        self.beam_options = []
        self.requests = []
        self.should_fail = match_no_request
        self.should_deny = match_no_request
        self.is_requester_pays = False
        self.encoded_objects = {}
        self.is_transcoding = False  # The service decompresses, and ignores ranges, unless `no-transform` is set.

    def forbid_listing(self, existing_keys):
        """As both services do without that permission, deny listings and every request for a missing key."""
        suffixes = tuple(f"/{key}" for key in existing_keys)
        self.should_deny = lambda method, path: not path.endswith(suffixes)

    def record_request(self, method, path):
        """Record a request, and return whether it must fail."""
        self.requests.append((method, path))
        return self.should_fail(method, path)

    def label(self, dataset, **options):
        """Label the copy of `dataset` in this bucket, and return the rows by id."""
        options = {"comparators": {"tiny": f"{self.url}/tiny.onnx"}, "beam_options": self.beam_options} | options
        # Without `preprocess`, the check of the convention would read most of these few images again.
        return dataset.label(f"{self.url}/photos", f"{self.url}/out", preprocess="tiny=rgb", **options)


@contextmanager
def serve_s3(monkeypatch):
    """Yield a bucket of a new S3 server."""
    bucket = Bucket("s3")
    moto = DomainDispatcherApplication(create_backend_app)

    def handle_request(environment, respond):
        method = environment["REQUEST_METHOD"]
        path = environment["PATH_INFO"]
        is_unpaid = bucket.is_requester_pays and environment.get("HTTP_X_AMZ_REQUEST_PAYER") != "requester"
        if is_unpaid or bucket.should_deny(method, path):
            body = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
            respond("403 Forbidden", [("Content-Length", str(len(body)))])
            return [] if method == "HEAD" else [body]
        if bucket.record_request(method, path):
            respond("500 Internal Server Error", [("Content-Length", "0")])
            return []
        return moto(environment, respond)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    with _serve_forever(server) as endpoint:
        bucket.endpoint = endpoint
        bucket.beam_options = [
            f"--s3_endpoint_url={bucket.endpoint}",
            "--s3_access_key_id=id",
            f"--s3_secret_access_key={SECRET}",
        ]
        boto3.client("s3", "us-east-1", endpoint_url=bucket.endpoint).create_bucket(Bucket=bucket.name)
        yield bucket


@contextmanager
def serve_gcs(monkeypatch):
    """Yield a bucket of a new GCS server."""
    bucket = Bucket("gs")
    storage = Storage(use_memory_fs=True)
    lock = threading.Lock()

    class RequestHandler(gcs_server.RequestHandler):
        def __init__(self, *args):
            super().__init__(storage, *args)

        def parse_request(self):
            if not super().parse_request():
                return False
            url = urlsplit(self.path)
            path = unquote(url.path)
            query = parse_qs(url.query)
            encoded_data = bucket.encoded_objects.get(path.partition("/o/")[2])
            if bucket.record_request(self.command, path):
                return self.send_error(500)
            if bucket.should_deny(self.command, path):
                return self.send_api_error(403, "The caller does not have access to the object, or it may not exist.")
            if bucket.is_requester_pays and "userProject" not in query:
                return self.send_api_error(400, "Bucket is a requester pays bucket but no user project provided.")
            if encoded_data:
                return self.send_encoded_object(encoded_data, query)
            self.is_locked = lock.acquire()  # The emulator's storage is not thread-safe.
            return True

        def send_encoded_object(self, data, query):
            if query.get("alt") != ["media"]:
                item = {"size": str(len(data)), "updated": "2027-01-01T00:00:00Z", "contentEncoding": "gzip"}
                return self.send_body(200, json.dumps(item).encode())
            if bucket.is_transcoding:
                return self.send_body(200, gzip.decompress(data))
            headers = {"Content-Encoding": "gzip"}
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if not span:
                return self.send_body(200, data, headers)
            start = int(span[1])
            stop = int(span[2]) + 1 if span[2] else len(data)
            part = data[start:stop]
            if not part:
                return self.send_api_error(416, "Request range not satisfiable")
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            return self.send_body(206, part, headers)

        def send_api_error(self, status, message):
            self.send_body(status, json.dumps({"error": {"code": status, "message": message}}).encode())

        def send_body(self, status, body, headers=None):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("Connection", "close")
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def finish(self):
            if getattr(self, "is_locked", False):
                lock.release()
            super().finish()

    create_bucket(bucket.name, storage)
    monkeypatch.setattr("gcsfs.retry.asyncio", _NoBackoff())
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
    with _serve_forever(server) as endpoint:
        bucket.endpoint = endpoint
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.endpoint)
        yield bucket


class _NoBackoff:
    async def sleep(self, _seconds):
        pass


@contextmanager
def _serve_forever(server):
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
