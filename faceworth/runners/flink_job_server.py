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


def fetch_jars(flink_version: str) -> Path:
    """Return the cached directory of the runner's jars for a version such as `2.0`, downloading them once."""
    directory = get_cache_directory() / f"beam-{beam.__version__}-flink-{flink_version}"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            maven = shutil.which("mvn")
            if not maven:
                raise FaceworthError(
                    "--runner flink needs Maven to fetch Beam's runner, or -- --flink_job_server_jar=JAR"
                )
            _logger.warning("Fetching Beam's Flink runner with Maven, once. This takes a few minutes.")
            download_directory = directory.with_name(f"{directory.name}.partial")
            properties = {
                "beam.version": beam.__version__,
                "flink.line": flink_version,
                "outputDirectory": download_directory,
            }
            command = [
                maven,
                "-q",
                "-B",
                "-f",
                str(files(__package__) / "flink_runner.xml"),
                "dependency:copy-dependencies",
            ]
            process_result = subprocess.run(
                [*command, *(f"-D{name}={value}" for name, value in properties.items())], capture_output=True, text=True
            )
            if process_result.returncode:
                cause = " ".join(
                    (process_result.stdout + process_result.stderr).replace("[ERROR]", "").splitlines()[:3]
                ).strip()
                raise FaceworthError(f"Maven cannot fetch Beam's runner for Flink {flink_version}: {cause}")
            download_directory.rename(directory)
    return directory


@contextmanager
def start_job_server(master: str, flink_version: str) -> Iterator[str]:
    """Yield the job server's loopback address. With the master `[local]`, it runs the embedded cluster too."""
    java = shutil.which("java")
    if not java:
        raise FaceworthError("--runner flink needs Java on the PATH")
    jars = fetch_jars(flink_version)
    (port,) = pick_port(None)
    with tempfile.TemporaryDirectory() as temporary_directory, open(f"{temporary_directory}/log", "w+") as log:
        Path(temporary_directory, "config.yaml").write_text(
            "rest.bind-address: localhost\njobmanager.bind-host: localhost\n"
        )
        properties = {
            "flink-master": master,
            "flink-conf-dir": os.environ.get("FLINK_CONF_DIR", temporary_directory),
            "job-host": "localhost",
            "job-port": port,
            "artifact-port": 0,
            "expansion-port": -1,
            "artifacts-dir": temporary_directory,
        }
        grpc_version = "v" + next(jars.glob("beam-vendor-grpc-*.jar")).name.split("-")[3].replace("_", "p")
        source = (files(__package__) / _LAUNCHER).read_text().replace("GRPC_VERSION", grpc_version)
        launcher = Path(temporary_directory, _LAUNCHER)
        launcher.write_text(source)
        command = [java, *JAVA_OPTIONS, f"-Djava.io.tmpdir={temporary_directory}", "-cp", f"{jars}/*", str(launcher)]
        process = subprocess.Popen(
            [*command, *(f"--{name}={value}" for name, value in properties.items())], stdout=log, stderr=log
        )
        try:
            with grpc.insecure_channel(f"localhost:{port}", [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
                try:
                    grpc.channel_ready_future(channel).result(timeout=60)
                except grpc.FutureTimeoutError:
                    raise FaceworthError(
                        f"Beam's job server did not start: {Path(log.name).read_text()[-800:]}"
                    ) from None
            yield f"localhost:{port}"
        finally:
            process.kill()
            process.wait()
