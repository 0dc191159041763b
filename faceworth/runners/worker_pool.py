"""The Python workers beside a Flink TaskManager: python -m faceworth.runners.worker_pool [HOST:PORT] [BEAM_OPTIONS]

Unlike Beam's own pool it listens on one address, loopback by default, because any client can run code on it. Its
workers are threads of one process, so the models load once however many slots and stages there are.
"""

import argparse
import logging
import threading
from functools import cache

import grpc
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_fn_api_pb2_grpc
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
from apache_beam.utils.thread_pool_executor import shared_unbounded_instance

DEFAULT_ADDRESS = "localhost:50000"
_WORKER_THREAD_PREFIXES = ("run_worker_", "read_grpc_client_inputs")  # The names that Beam gives these threads


def start_worker_pool(address: str) -> tuple[grpc.Server, int]:
    """Start serving workers at `address`, and return the server and its port."""
    _suppress_disconnection_tracebacks()
    server = grpc.server(shared_unbounded_instance(), options=[("grpc.http2.max_ping_strikes", 0)])
    servicer = BeamFnExternalWorkerPoolServicer(data_buffer_time_limit_ms=0)
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(servicer, server)
    port = server.add_insecure_port(address)
    server.start()
    return server, port


@cache
def _suppress_disconnection_tracebacks() -> None:
    """Keep the workers' threads from printing a traceback when the runner closes their streams.

    Flink closes an idle worker's data and control streams in any order. If the data stream is first, Beam's threads
    end with an RpcError although no work has failed. The runner itself reports a stream that breaks during a bundle.
    """
    previous_hook = threading.excepthook

    def report_exception(arguments: threading.ExceptHookArgs) -> None:
        is_worker_thread = arguments.thread is not None and arguments.thread.name.startswith(_WORKER_THREAD_PREFIXES)
        is_disconnection = is_worker_thread and isinstance(arguments.exc_value, grpc.RpcError)
        if not is_disconnection:
            previous_hook(arguments)

    threading.excepthook = report_exception


def main() -> None:
    """Serve workers until the process is terminated."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS)
    arguments, beam_options = parser.parse_known_args()
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    logging.getLogger("faceworth").setLevel(logging.INFO)
    FileSystems.set_options(PipelineOptions(beam_options))
    server, _ = start_worker_pool(arguments.address)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
