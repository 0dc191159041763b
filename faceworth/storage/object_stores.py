"""The fsspec clients of gs:// and s3://, configured by Beam's options, and the two requests that fsspec lacks.

Its own `info` costs two requests, and its `find` keeps a whole listing in memory.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, S3Options

MAX_CONNECTIONS = 128


@dataclass(frozen=True)
class ListingPage:
    files: list[tuple[str, str]]  # Each key and its change token
    prefixes: list[str]


class GcsStore:
    extra = "gcp"

    def __init__(self, options: PipelineOptions) -> None:
        from apache_beam.internal.gcp import auth
        from gcsfs.core import GCSFileSystem  # The package's default class also opens a gRPC channel.

        cloud = options.view_as(GoogleCloudOptions)
        is_anonymous = cloud.no_auth or "STORAGE_EMULATOR_HOST" in os.environ  # As in Google's own clients
        credentials = None if is_anonymous else auth.get_service_credentials(options)
        token = credentials.get_google_auth_credentials() if credentials else "anon"
        self.client = GCSFileSystem(
            cloud.project or "", token=token, use_listings_cache=False, skip_instance_cache=True
        )

    def get_change_token(self, bucket: str, key: str) -> str:
        return self._format_change_token(self.client.call("GET", "b/{}/o/{}", bucket, key, json_out=True))

    def list_pages(self, bucket: str, prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
        query = {"prefix": prefix, "startOffset": start_key, "delimiter": delimiter}
        while True:
            parameters = {name: value for name, value in query.items() if value}
            page = self.client.call("GET", "b/{}/o", bucket, json_out=True, **parameters)
            files = [(item["name"], self._format_change_token(item)) for item in page.get("items", [])]
            yield ListingPage(files, page.get("prefixes", []))
            if not (query := query | {"pageToken": page.get("nextPageToken")})["pageToken"]:
                return

    @staticmethod
    def _format_change_token(item: dict[str, Any]) -> str:
        return f"{item['size']}:{datetime.fromisoformat(item['updated']).timestamp()}"


class S3Store:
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

    def get_change_token(self, bucket: str, key: str) -> str:
        head = self.client.call_s3("head_object", Bucket=bucket, Key=key)
        return f"{head['ContentLength']}:{head['ETag']}"

    def list_pages(self, bucket: str, prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
        query = {"Prefix": prefix, "StartAfter": start_key, "Delimiter": delimiter}
        while True:
            parameters = {name: value for name, value in query.items() if value}
            page = self.client.call_s3("list_objects_v2", Bucket=bucket, **parameters)
            files = [(item["Key"], f"{item['Size']}:{item['ETag']}") for item in page.get("Contents", [])]
            yield ListingPage(files, [item["Prefix"] for item in page.get("CommonPrefixes", [])])
            if not (query := query | {"ContinuationToken": page.get("NextContinuationToken")})["ContinuationToken"]:
                return


STORE_TYPES: dict[str, type[GcsStore | S3Store]] = {"gs": GcsStore, "s3": S3Store}
