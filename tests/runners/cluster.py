"""A JobManager and two TaskManagers on loopback, each TaskManager with its own pool of Python workers."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress

import requests
from apache_beam.utils.subprocess_server import pick_port

from faceworth.runners.flink_job_server import JAVA_OPTIONS
from tests.helpers import ROOT, install_package, wait_until

FLINK = ROOT / ".flink/pyflink"
STARTUP_OPTIONS = [
    "-XX:TieredStopAtLevel=1",  # The JVM starts sooner.
    "-Dpekko.remote.classic.startup-timeout=120s",  # A busy machine exceeds the default, which Flink cannot set.
]


class Cluster(ExitStack):
    """Its processes run from `start` until the context exits."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.processes = {}
        self.worker_cache = directory / "cache"  # Not the launcher's. The pools share it, to compile each model once.
        rest_port, self._rpc_port, self._pool_port = pick_port(None, None, None)
        self.address = f"localhost:{rest_port}"
        self.beam_options = [f"--flink_master={self.address}", f"--environment_config=workers:{self._pool_port}"]

    def start(self):
        config_directory = self.directory / "conf"
        config_directory.mkdir()
        options = {
            **dict.fromkeys(("rest.bind-address", "rest.address", "jobmanager.rpc.address"), "localhost"),
            **dict.fromkeys(("jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host"), "localhost"),
            "rest.port": self.address.partition(":")[2],
            "jobmanager.rpc.port": self._rpc_port,
            "jobmanager.memory.process.size": "1200m",
            "taskmanager.memory.process.size": "1700m",
            "heartbeat.interval": "2s",
            **dict.fromkeys(("pekko.ask.timeout", "pekko.lookup.timeout", "pekko.tcp.timeout"), "120s"),  # Under load
            "slot.request.timeout": "10s",
            "io.tmp.dirs": self.directory,
        }
        (config_directory / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in options.items()))
        flink = {
            "FLINK_CONF_DIR": str(config_directory),
            "FLINK_LOG_DIR": str(self.directory),
            "FLINK_PID_DIR": str(self.directory),
        }
        # Given here and not in config.yaml, or Flink's scripts add a security manager that Java 25 rejects.
        flink["FLINK_ENV_JAVA_OPTS"] = " ".join([*JAVA_OPTIONS, *STARTUP_OPTIONS])
        self._start_process("jobmanager", ["bash", FLINK / "bin/jobmanager.sh", "start-foreground"], flink)
        python, package_environment = install_package(self.directory)
        for index in (0, 1):
            # As on two machines, one name resolves to each TaskManager's own workers.
            host = f"127.0.0.{index + 2}"
            hosts_file = self.directory / f"hosts{index}"
            hosts_file.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{host} workers\n")
            environment = {"JVM_ARGS": f"-Djdk.net.hosts.file={hosts_file}"}
            self._start_process(
                f"taskmanager{index}", ["bash", FLINK / "bin/taskmanager.sh", "start-foreground"], flink | environment
            )
            environment = {"FACEWORTH_CACHE": str(self.worker_cache)}
            pool = [*python, "-m", "faceworth.runners.worker_pool", f"{host}:{self._pool_port}"]
            self._start_process(f"workers{index}", pool, package_environment | environment)
        self.wait_for_slots(2)

    def wait_for_slots(self, slot_count):
        def get_slot_count():
            assert self.processes["jobmanager"].poll() is None, self.read_log("jobmanager")[:2000]
            with suppress(requests.RequestException):
                return requests.get(f"http://{self.address}/overview", timeout=5).json().get("slots-total")

        wait_until(lambda: get_slot_count() == slot_count)

    def read_log(self, name):
        return (self.directory / f"{name}.txt").read_text()

    def _start_process(self, name, command, environment):
        log = self.enter_context((self.directory / f"{name}.txt").open("w"))
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, env=os.environ | environment)
        self.processes[name] = self.enter_context(process)
        self.callback(process.kill)
