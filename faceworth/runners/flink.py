"""A Flink cluster, or Flink's embedded cluster if no address is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import apache_beam as beam
import requests
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions, PortableOptions
from apache_beam.runners.portability import flink_runner

from faceworth.runners import worker_pool
from faceworth.runners.beam_options import set_defaults
from faceworth.runners.errors import wait_for_job
from faceworth.runners.flink_job_server import start_job_server
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.options import JobOptions

_EMBEDDED_FLINK_VERSION = "2.0"


@dataclass(frozen=True)
class FlinkRunner:
    beam_options: PipelineOptions

    def validate_options(self, options: JobOptions) -> JobOptions:
        """Return `options`, and read the Flink version and the default parallelism from the cluster."""
        flink = self.beam_options.view_as(FlinkRunnerOptions)
        if flink.flink_submit_uber_jar:
            raise FaceworthError("remove --flink_submit_uber_jar: with it, Beam cannot monitor a job on Flink 2")
        url = self._get_cluster_url()
        if not url:
            set_defaults(flink, flink_version=_EMBEDDED_FLINK_VERSION, parallelism=2)
            return options
        try:
            overview = requests.get(f"{url}/overview", timeout=20).json()
            version = ".".join(overview["flink-version"].split(".")[:2])
            slot_count = overview["slots-total"]
        except (requests.RequestException, KeyError) as error:
            raise FaceworthError(
                f"no Flink cluster responds at {flink.flink_master} ({type(error).__name__})"
            ) from None
        if version not in flink.PUBLISHED_FLINK_VERSIONS:
            raise FaceworthError(f"Beam supports Flink {', '.join(flink.PUBLISHED_FLINK_VERSIONS)}, not {version}")
        if not slot_count and flink.parallelism < 1:
            raise FaceworthError("the cluster has no TaskManager; start one, or set --parallelism if it starts its own")
        set_defaults(flink, flink_version=version, parallelism=slot_count)
        return options

    def validate_job(self, job: Job) -> None:
        """Accept `job`, because the launcher cannot know the workers' file systems."""

    @contextmanager
    def create_pipeline(self, job: Job) -> Iterator[beam.Pipeline]:
        """Yield a pipeline, with a job server and, for the embedded cluster, a pool of workers."""
        flink = self.beam_options.view_as(FlinkRunnerOptions)
        portable = self.beam_options.view_as(PortableOptions)
        url = self._get_cluster_url()
        with ExitStack() as stack:
            if portable.environment_type == "LOOPBACK" or not (
                url or portable.environment_type or portable.job_endpoint
            ):
                server, port = worker_pool.start_worker_pool("localhost:0")  # Beam's own listens on all interfaces.
                stack.callback(server.stop, 1)
                portable.environment_type = "EXTERNAL"
                portable.environment_config = f"localhost:{port}"
            else:  # Without the cache, workers in containers would be restarted for each stage.
                set_defaults(portable, environment_type="EXTERNAL", environment_cache_millis=600_000)
            if portable.environment_type == "EXTERNAL" and not portable.environment_options:
                set_defaults(portable, environment_config=worker_pool.DEFAULT_ADDRESS)
            if not (portable.job_endpoint or flink.flink_job_server_jar):
                master = urlsplit(url).netloc if url else "[local]"
                portable.job_endpoint = stack.enter_context(start_job_server(master, flink.flink_version))
            yield beam.Pipeline(flink_runner.FlinkRunner(), self.beam_options)

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Submit `pipeline` and wait for it."""
        wait_for_job(pipeline.run(), "Flink")
        return True

    def _get_cluster_url(self) -> str | None:
        """Return None for the embedded cluster."""
        master = self.beam_options.view_as(FlinkRunnerOptions).flink_master
        return None if master in flink_runner.MAGIC_HOST_NAMES else flink_runner.FlinkRunner.add_http_scheme(master)
