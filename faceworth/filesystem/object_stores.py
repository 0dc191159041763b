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

MAX_CONNECTIONS = 128
_MAX_DECODED_OBJECTS = 8  # Each occupies temporary disk space.


@dataclass(frozen=True)
class ListingPage:
    files: list[tuple[str, str]]  # Each key and its change token
    prefixes: list[str]


@dataclass(frozen=True)
class ObjectInfo:
    change_token: str
    is_gzip_encoded: bool = False  # Then the size and the ranges of the stored bytes are not those of the contents.


class GcsStore:
    """Google Cloud Storage."""

    extra = "gcp"

    def __init__(self, options: PipelineOptions) -> None:
        from apache_beam.internal.gcp import auth
        from gcsfs.core import GCSFileSystem  # The package's default class also opens a gRPC channel.

        cloud = options.view_as(GoogleCloudOptions)
        is_anonymous = cloud.no_auth or "STORAGE_EMULATOR_HOST" in os.environ  # As in Google's own clients
        credentials = None if is_anonymous else auth.get_service_credentials(options)
        token = credentials.get_google_auth_credentials() if credentials else "anon"
        create_client = partial(
            GCSFileSystem, cloud.project or "", token=token, use_listings_cache=False, skip_instance_cache=True
        )
        self.client = create_client()
        self._range_client = create_client(session_kwargs={"auto_decompress": False})  # A part of a gzip stream

    @staticmethod
    def get_error_types() -> tuple[type[Exception], ...]:
        """Return the client's own exceptions for a failed request."""
        from aiohttp import ClientError
        from gcsfs.retry import ChecksumError, HttpError
        from google.auth.exceptions import GoogleAuthError

        return ClientError, ChecksumError, HttpError, GoogleAuthError

    def get_info(self, path: str) -> ObjectInfo:
        """Request an object's metadata."""
        item = self.client.call("GET", "b/{}/o/{}", *split_path(path), json_out=True)
        return ObjectInfo(self._format_change_token(item), item.get("contentEncoding", "").lower() == "gzip")

    def read_range(self, path: str, start: int, stop: int | None) -> bytes:
        """Return `[start:stop]` of an object's contents. Unless it is gzip-encoded, that takes one request."""
        from gcsfs.retry import HttpError

        span = f"bytes={start}-{'' if stop is None else stop - 1}"
        try:
            headers, data = self._range_client.call("GET", self.client.url(path), headers={"Range": span})
            # For an encoded object, the service sends a range of the compressed bytes, or ignores the range.
            if "Content-Range" in headers and headers.get("Content-Encoding", "identity") == "identity":
                return data
        except HttpError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            if not self.get_info(path).is_gzip_encoded:
                return b""
        return self.download_contents(path, self.get_info(path))[start:stop].to_pybytes()

    @lru_cache(_MAX_DECODED_OBJECTS)  # noqa: B019  A store lives as long as its process.
    def download_contents(self, path: str, _info: ObjectInfo) -> pa.Buffer:
        """Return an object's decompressed contents, mapped from a temporary file that is already unlinked."""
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
        return f"{item['size']}:{datetime.fromisoformat(item['updated']).timestamp()}"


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
            yield ListingPage(files, [item["Prefix"] for item in page.get("CommonPrefixes", [])])
            query["ContinuationToken"] = page.get("NextContinuationToken")
            if not query["ContinuationToken"]:
                return


STORE_TYPES: dict[str, type[GcsStore | S3Store]] = {"gs": GcsStore, "s3": S3Store}


def split_path(path: str) -> tuple[str, str]:
    """Return the bucket and the key of a gs:// or s3:// path."""
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key
