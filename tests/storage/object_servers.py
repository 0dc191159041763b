"""S3 and GCS servers on loopback, which record their requests and fail those that a test chooses."""

import logging
import threading
import uuid
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import boto3
from gcp_storage_emulator import server as gcs_server
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.storage import Storage
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "a-secret-that-must-not-leak"


class Bucket:
    """`should_fail(method, path)` decides which requests get a 500."""

    def __init__(self, scheme):
        self.name, self.requests, self.should_fail = uuid.uuid4().hex, [], lambda method, path: False
        self.url, self.beam_options = f"{scheme}://{self.name}", []

    def record_request(self, method, path):
        self.requests.append((method, path))
        return self.should_fail(method, path)

    def label(self, dataset, **options):
        options = {"comparators": {"tiny": f"{self.url}/tiny.onnx"}, "beam_options": self.beam_options} | options
        # Without `preprocess`, the check of the convention would read most of these few images again.
        return dataset.label(f"{self.url}/photos", f"{self.url}/out", preprocess="tiny=rgb", **options)


@contextmanager
def serve_s3(monkeypatch):
    bucket, moto = Bucket("s3"), DomainDispatcherApplication(create_backend_app)

    def handle_request(environment, respond):
        if bucket.record_request(environment["REQUEST_METHOD"], environment["PATH_INFO"]):
            respond("500 Internal Server Error", [("Content-Length", "0")])
            return []
        return moto(environment, respond)

    for name, value in {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": SECRET, "MAX_ATTEMPTS": "2"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    with _serve_forever(make_server("127.0.0.1", 0, handle_request, threaded=True)) as bucket.endpoint:
        bucket.beam_options = [
            f"--s3_endpoint_url={bucket.endpoint}",
            "--s3_access_key_id=id",
            f"--s3_secret_access_key={SECRET}",
        ]
        boto3.client("s3", "us-east-1", endpoint_url=bucket.endpoint).create_bucket(Bucket=bucket.name)
        yield bucket


@contextmanager
def serve_gcs(monkeypatch):
    bucket, storage, lock = Bucket("gs"), Storage(use_memory_fs=True), threading.Lock()

    class RequestHandler(gcs_server.RequestHandler):
        def __init__(self, *args):
            super().__init__(storage, *args)

        def parse_request(self):
            if is_parsed := super().parse_request():
                if bucket.record_request(self.command, unquote(urlsplit(self.path).path)):
                    return self.send_error(500)
                self.is_locked = lock.acquire()  # The emulator's storage is not thread-safe.
            return is_parsed

        def finish(self):
            if getattr(self, "is_locked", False):
                lock.release()
            super().finish()

    create_bucket(bucket.name, storage)
    monkeypatch.setattr("gcsfs.retry.asyncio", _NoBackoff())
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with _serve_forever(ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)) as bucket.endpoint:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.endpoint)
        yield bucket


class _NoBackoff:
    async def sleep(self, _seconds):
        pass


@contextmanager
def _serve_forever(server):
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
