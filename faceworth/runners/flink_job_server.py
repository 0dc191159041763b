"""Beam's Flink job server, started from the runner's jars on Maven Central."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import apache_beam as beam
import grpc
from apache_beam.utils.subprocess_server import pick_port
from filelock import FileLock

from faceworth.models.cache import get_cache_directory
from faceworth.schemas.errors import FaceworthError

_logger = logging.getLogger(__name__)
_LAUNCHER = "LoopbackJobServer.java"
_OPENED_PACKAGES = ("java.lang", "java.nio", "java.util", "java.util.concurrent", "java.util.concurrent.atomic")
JAVA_OPTIONS = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES]
_STARTUP_TIMEOUT_SECONDS = 60  # Java compiles the launcher first, which is slow on a busy machine.
_RECONNECT_MILLISECONDS = 200  # gRPC's own backoff would notice the started server seconds late.
_MAVEN_ERROR_LINE_COUNT = 3  # The later lines are Maven's generic advice.
_MAX_LOG_LENGTH = 800  # The end of the server's log has the cause of a failure.


def fetch_jars(flink_version: str) -> Path:
    """Return the cached directory of the runner's jars for a version such as `2.0`, downloading them once."""
    directory = get_cache_directory() / f"beam-{beam.__version__}-flink-{flink_version}"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            download_directory = directory.with_name(f"{directory.name}.partial")
            _download_jars(flink_version, download_directory)
            download_directory.rename(directory)
    return directory


@contextmanager
def start_job_server(master: str, flink_version: str) -> Iterator[str]:
    """Yield the job server's loopback address. With the master `[local]`, it runs the embedded cluster too."""
    java = shutil.which("java")
    if not java:
        raise FaceworthError("--runner flink needs Java on the PATH")
    jar_directory = fetch_jars(flink_version)
    (port,) = pick_port(None)
    address = f"localhost:{port}"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.yaml").write_text("rest.bind-address: localhost\njobmanager.bind-host: localhost\n")
        server_options = {
            "flink-master": master,
            "flink-conf-dir": os.environ.get("FLINK_CONF_DIR", directory),
            "job-host": "localhost",
            "job-port": port,
            "artifact-port": 0,
            "expansion-port": -1,
            "artifacts-dir": directory,
        }
        command = [java, *JAVA_OPTIONS, f"-Djava.io.tmpdir={directory}", "-cp", f"{jar_directory}/*"]
        command.append(_write_launcher(jar_directory, directory))
        command += [f"--{name}={value}" for name, value in server_options.items()]
        log_path = Path(directory, "log")
        with log_path.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            _wait_for_server(address, log_path)
            yield address
        finally:
            process.kill()
            process.wait()


def _download_jars(flink_version: str, directory: Path) -> None:
    maven = shutil.which("mvn")
    if not maven:
        raise FaceworthError("--runner flink needs Maven to fetch Beam's runner, or -- --flink_job_server_jar=JAR")
    _logger.warning("Fetching Beam's Flink runner with Maven, once. This takes a few minutes.")
    project_file = str(files(__package__) / "flink_runner.xml")
    command = [maven, "-q", "-B", "-f", project_file, "dependency:copy-dependencies"]
    command += [f"-Dbeam.version={beam.__version__}", f"-Dflink.line={flink_version}", f"-DoutputDirectory={directory}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        lines = (result.stdout + result.stderr).replace("[ERROR]", "").splitlines()
        cause = " ".join(lines[:_MAVEN_ERROR_LINE_COUNT]).strip()
        raise FaceworthError(f"Maven cannot fetch Beam's runner for Flink {flink_version}: {cause}")


def _write_launcher(jar_directory: Path, directory: str) -> str:
    """Write the launcher's source into `directory`, for the version of gRPC that Beam vendors, and return its path."""
    grpc_jar = next(jar_directory.glob("beam-vendor-grpc-*.jar"))
    jar_version = grpc_jar.name.split("-")[3]  # Such as 1_69_0, whose Java package is v1p69p0
    package_version = "v" + jar_version.replace("_", "p")
    template = (files(__package__) / _LAUNCHER).read_text()
    path = Path(directory, _LAUNCHER)
    path.write_text(template.replace("GRPC_VERSION", package_version))
    return str(path)


def _wait_for_server(address: str, log_path: Path) -> None:
    with grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", _RECONNECT_MILLISECONDS)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(timeout=_STARTUP_TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            log_end = log_path.read_text()[-_MAX_LOG_LENGTH:]
            raise FaceworthError(f"Beam's job server did not start: {log_end}") from None
