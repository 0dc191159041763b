"""The Python workers beside a Flink TaskManager: python -m faceworth.runners.worker_pool [HOST:PORT] [BEAM_OPTIONS]

Unlike Beam's own pool it listens on one address, loopback by default, because any client can run code on it. Its
workers are threads of one process, so the models load once however many slots and stages there are.
"""

import argparse
import logging

import grpc
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_fn_api_pb2_grpc
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
from apache_beam.utils.thread_pool_executor import shared_unbounded_instance

DEFAULT_ADDRESS = "localhost:50000"


def start_worker_pool(address: str) -> tuple[grpc.Server, int]:
    """Return the running server and its port."""
    server = grpc.server(shared_unbounded_instance(), options=[("grpc.http2.max_ping_strikes", 0)])
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(
        BeamFnExternalWorkerPoolServicer(data_buffer_time_limit_ms=0), server
    )
    port = server.add_insecure_port(address)
    server.start()
    return server, port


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
