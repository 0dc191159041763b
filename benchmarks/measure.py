"""Measuring whole processes and single calls."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from faceworth.inference.hardware import get_cpu_count

FACEWORTH = [sys.executable, "-m", "faceworth"]


@dataclass(frozen=True)
class ProcessResult:
    start_time: float
    seconds: float
    peak_gib: float  # Resident, with its child processes. Pages that they share count once for each.
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.2f} GiB"


def describe_processor() -> str:
    """Return the processor's name, its number of cores, and its instructions for reduced precision."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    name = f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"
    extensions = [flag for flag in fields.get("flags", "").split() if "vnni" in flag or "bf16" in flag]
    return f"{name}, {get_cpu_count()} cores, {', '.join(extensions) or 'no VNNI or bfloat16'}"


def run_process(*command: object) -> ProcessResult:
    """Run `command` to its end, or exit with its error output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_time = time.time()
        peak_bytes = 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                processes = process, *process.children(recursive=True)
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(0.1)
        seconds = time.time() - start_time
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
        sys.stderr.writelines(
            line for line in errors if "falls back" in line or "runs on onnxruntime" in line or "not run on" in line
        )
        return ProcessResult(start_time, seconds, peak_bytes / 2**30, output.read())


def measure_min_seconds(action: Callable[[], object], repeat_count: int = 5) -> float:
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start)
    return min(durations)


def run_cases(cases: dict[str, Callable[[Path], None]], description: str) -> None:
    """Run the cases that the command line names, or all, each in a temporary directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"run only these of {', '.join(cases)}")
    for name in parser.parse_args().cases or cases:
        with tempfile.TemporaryDirectory() as directory_name:
            cases[name](Path(directory_name))
