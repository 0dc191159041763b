"""The fsspec clients of gs:// and s3://, configured by Beam's options, and the requests that fsspec lacks.

Its own `info` costs two requests, its `find` keeps a whole listing in memory, and its ranged reads fail on an object
with `Content-Encoding: gzip`.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any

import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, S3Options

MAX_CONNECTIONS = 128  # Several threads' concurrent requests. botocore's default of 10 would serialise them.
_MAX_DECODED_OBJECTS = 8  # Each occupies temporary disk space.
_ANONYMOUS_TOKEN = "anon"


@dataclass(frozen=True)
class ListingPage:
    """The response to one listing request."""

    files: list[tuple[str, str]]  # Each key and its change token
    prefixes: list[str]  # With a delimiter: the keys of the subdirectories


@dataclass(frozen=True)
class ObjectInfo:
    """An object's metadata."""

    change_token: str
    is_gzip_encoded: bool = False  # Then the size and the ranges of the stored bytes are not those of the contents.


class GcsStore:
    """Google Cloud Storage."""

    extra = "gcp"

    def __init__(self, options: PipelineOptions) -> None:
        from gcsfs.core import GCSFileSystem  # The package's default class also opens a gRPC channel.

        project = options.view_as(GoogleCloudOptions).project or ""
        token = self._get_token(options)
        create_client = partial(GCSFileSystem, project, token=token, use_listings_cache=False, skip_instance_cache=True)
        self.client = create_client()
        self._range_client = create_client(session_kwargs={"auto_decompress": False})  # A part of a gzip stream

    @staticmethod
    def _get_token(options: PipelineOptions) -> Any:
        """Return Beam's credentials, or gcsfs's token for anonymous access."""
        from apache_beam.internal.gcp import auth

        uses_emulator = "STORAGE_EMULATOR_HOST" in os.environ  # Google's own clients send it no credentials either.
        if options.view_as(GoogleCloudOptions).no_auth or uses_emulator:
            return _ANONYMOUS_TOKEN
        credentials = auth.get_service_credentials(options)
        if not credentials:
            return _ANONYMOUS_TOKEN
        return credentials.get_google_auth_credentials()

    @staticmethod
    def get_error_types() -> tuple[type[Exception], ...]:
        """Return the client's own exceptions for a failed request."""
        from aiohttp import ClientError
        from gcsfs.retry import ChecksumError, HttpError
        from google.auth.exceptions import GoogleAuthError

        return ClientError, ChecksumError, HttpError, GoogleAuthError

    def get_info(self, path: str) -> ObjectInfo:
        """Request an object's metadata."""
        bucket, key = split_path(path)
        item = self.client.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        is_gzip_encoded = item.get("contentEncoding", "").lower() == "gzip"
        return ObjectInfo(self._format_change_token(item), is_gzip_encoded)

    def read_range(self, path: str, start: int, stop: int | None) -> bytes:
        """Return `[start:stop]` of an object's contents. Unless it is gzip-encoded, that takes one request."""
        from gcsfs.retry import HttpError

        byte_range = f"bytes={start}-" if stop is None else f"bytes={start}-{stop - 1}"
        try:
            headers, data = self._range_client.call("GET", self.client.url(path), headers={"Range": byte_range})
            # For an encoded object, the service sends a range of the compressed bytes, or ignores the range.
            if "Content-Range" in headers and headers.get("Content-Encoding", "identity") == "identity":
                return data
        except HttpError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            if not self.get_info(path).is_gzip_encoded:
                return b""
        contents = self.download_contents(path, self.get_info(path))
        return contents[start:stop].to_pybytes()

    @lru_cache(_MAX_DECODED_OBJECTS)  # noqa: B019  A store lives as long as its process.
    def download_contents(self, path: str, _info: ObjectInfo) -> pa.Buffer:
        """Return an object's decompressed contents, mapped from a temporary file that is already unlinked.

        `_info` is a part of the cache key, so that a replaced object is downloaded again.
        """
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            self.client.get_file(path, f"{directory}/contents", concurrency=1)
            with pa.memory_map(f"{directory}/contents") as file:
                return file.read_buffer()

    def list_pages(self, bucket: str, prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
        """Yield the keys with `prefix` from `start_key` on, one request at a time."""
        query = {"prefix": prefix, "startOffset": start_key, "delimiter": delimiter}
        while True:
            parameters = {name: value for name, value in query.items() if value}
            page = self.client.call("GET", "b/{}/o", bucket, json_out=True, **parameters)
            files = [(item["name"], self._format_change_token(item)) for item in page.get("items", [])]
            yield ListingPage(files, page.get("prefixes", []))
            query["pageToken"] = page.get("nextPageToken")
            if not query["pageToken"]:
                return

    @staticmethod
    def _format_change_token(item: dict[str, Any]) -> str:
        update_time = datetime.fromisoformat(item["updated"])
        return f"{item['size']}:{update_time.timestamp()}"


class S3Store:
    """Amazon S3 and compatible servers."""

    extra = "aws"

    def __init__(self, options: PipelineOptions) -> None:
        from s3fs import S3FileSystem

        s3 = options.view_as(S3Options)
        client_options = {"region_name": s3.s3_region_name, "api_version": s3.s3_api_version, "verify": s3.s3_verify}
        self.client = S3FileSystem(
            endpoint_url=s3.s3_endpoint_url,
            key=s3.s3_access_key_id,
            secret=s3.s3_secret_access_key,
            token=s3.s3_session_token,
            use_ssl=not s3.s3_disable_ssl,
            client_kwargs={name: value for name, value in client_options.items() if value is not None},
            config_kwargs={"max_pool_connections": MAX_CONNECTIONS},
            max_concurrency=1,  # Otherwise each read first asks for the size.
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    @staticmethod
    def get_error_types() -> tuple[type[Exception], ...]:
        """Return the client's own exceptions for a failed request."""
        from aiohttp import ClientError
        from botocore import exceptions
        from botocore.parsers import ResponseParserError

        return ClientError, exceptions.BotoCoreError, exceptions.ClientError, ResponseParserError

    def get_info(self, path: str) -> ObjectInfo:
        """Request an object's metadata."""
        bucket, key = split_path(path)
        head = self.client.call_s3("head_object", Bucket=bucket, Key=key)
        return ObjectInfo(f"{head['ContentLength']}:{head['ETag']}")

    def read_range(self, path: str, start: int, stop: int | None) -> bytes:
        """Return `[start:stop]` of an object, with one request."""
        try:
            return self.client.cat_file(path, start=start, end=stop)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):  # The object ends before `start`.
                return b""
            raise

    def list_pages(self, bucket: str, prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
        """Yield the keys with `prefix` after `start_key`, one request at a time."""
        query = {"Prefix": prefix, "StartAfter": start_key, "Delimiter": delimiter}
        while True:
            parameters = {name: value for name, value in query.items() if value}
            page = self.client.call_s3("list_objects_v2", Bucket=bucket, **parameters)
            files = [(item["Key"], f"{item['Size']}:{item['ETag']}") for item in page.get("Contents", [])]
            prefixes = [item["Prefix"] for item in page.get("CommonPrefixes", [])]
            yield ListingPage(files, prefixes)
            query["ContinuationToken"] = page.get("NextContinuationToken")
            if not query["ContinuationToken"]:
                return


type ObjectStore = GcsStore | S3Store

STORE_TYPES: dict[str, type[ObjectStore]] = {"gs": GcsStore, "s3": S3Store}


def split_path(path: str) -> tuple[str, str]:
    """Return the bucket and the key of a gs:// or s3:// path."""
    _, _, location = path.partition("://")
    bucket, _, key = location.partition("/")
    return bucket, key
