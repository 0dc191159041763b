"""A Flink cluster, or Flink's embedded cluster if no address is given."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
from faceworth.schemas.hardware import Hardware

_EMBEDDED_FLINK_VERSION = "2.0"
_EMBEDDED_PARALLELISM = 2  # The stages that decode images have their own threads.
_REQUEST_TIMEOUT_SECONDS = 20  # A JobManager that is running answers much sooner.
_ENVIRONMENT_CACHE_MILLISECONDS = 600_000  # Without the cache, workers in containers would restart for each stage.
_WORKER_POOL_GRACE_SECONDS = 1  # The job has ended, so no request needs longer.


class FlinkRunner:
    """Submits a graph to Flink. Raises FaceworthError if the cluster is unreachable or unsupported."""

    def __init__(self, beam_options: PipelineOptions, hardware: Hardware) -> None:
        self.beam_options = beam_options
        self.hardware = hardware
        self._flink_options = beam_options.view_as(FlinkRunnerOptions)
        self._portable_options = beam_options.view_as(PortableOptions)
        if self._flink_options.flink_submit_uber_jar:
            raise FaceworthError("remove --flink_submit_uber_jar: with it, Beam cannot monitor a job on Flink 2")
        self._cluster_url = _get_cluster_url(self._flink_options.flink_master)
        if self._cluster_url:
            self._set_cluster_defaults()
        else:
            set_defaults(self._flink_options, flink_version=_EMBEDDED_FLINK_VERSION, parallelism=_EMBEDDED_PARALLELISM)

    def validate_paths(self, paths: Iterable[str]) -> None:
        """Accept `paths`, because the launcher cannot know the workers' file systems."""

    @contextmanager
    def create_pipeline(self, job_name: str) -> Iterator[beam.Pipeline]:
        """Yield a pipeline, with a job server and, for the embedded cluster, a pool of workers."""
        portable = self._portable_options
        with ExitStack() as stack:
            if self._needs_local_worker_pool():
                server, port = worker_pool.start_worker_pool("localhost:0")  # Beam's own listens on all interfaces.
                stack.callback(server.stop, _WORKER_POOL_GRACE_SECONDS)
                portable.environment_type = "EXTERNAL"
                portable.environment_config = f"localhost:{port}"
            else:
                set_defaults(
                    portable, environment_type="EXTERNAL", environment_cache_millis=_ENVIRONMENT_CACHE_MILLISECONDS
                )
            if portable.environment_type == "EXTERNAL" and not portable.environment_options:
                set_defaults(portable, environment_config=worker_pool.DEFAULT_ADDRESS)
            if not (portable.job_endpoint or self._flink_options.flink_job_server_jar):
                master = urlsplit(self._cluster_url).netloc if self._cluster_url else "[local]"
                job_server = start_job_server(master, self._flink_options.flink_version)
                portable.job_endpoint = stack.enter_context(job_server)
            yield beam.Pipeline(flink_runner.FlinkRunner(), self.beam_options)

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Submit `pipeline`, wait for its end, and return True."""
        wait_for_job(pipeline.run(), "Flink")
        return True

    def _set_cluster_defaults(self) -> None:
        """Read the Flink version and the default parallelism from the cluster."""
        flink = self._flink_options
        try:
            overview = requests.get(f"{self._cluster_url}/overview", timeout=_REQUEST_TIMEOUT_SECONDS).json()
            full_version = overview["flink-version"]
            slot_count = overview["slots-total"]
        except (requests.RequestException, KeyError) as error:
            error_name = type(error).__name__
            raise FaceworthError(f"no Flink cluster responds at {flink.flink_master} ({error_name})") from None
        version = ".".join(full_version.split(".")[:2])
        if version not in flink.PUBLISHED_FLINK_VERSIONS:
            raise FaceworthError(f"Beam supports Flink {', '.join(flink.PUBLISHED_FLINK_VERSIONS)}, not {version}")
        if slot_count == 0 and flink.parallelism < 1:
            raise FaceworthError("the cluster has no TaskManager; start one, or set --parallelism if it starts its own")
        set_defaults(flink, flink_version=version, parallelism=slot_count)

    def _needs_local_worker_pool(self) -> bool:
        """Return whether the workers are threads of this process: on request, or for the embedded cluster."""
        portable = self._portable_options
        if portable.environment_type:
            return portable.environment_type == "LOOPBACK"
        return not self._cluster_url and not portable.job_endpoint


def _get_cluster_url(master: str) -> str | None:
    """Return the URL of `--flink_master`, or None for the embedded cluster."""
    if master in flink_runner.MAGIC_HOST_NAMES:
        return None
    return flink_runner.FlinkRunner.add_http_scheme(master)
