import subprocess
import sys

SCRIPT = """
import threading, grpc
from faceworth.runners.worker_pool import start_worker_pool

def raise_error(error):
    raise error

server, _ = start_worker_pool("localhost:0")
for name, error in [
    ("run_worker_1-1", grpc.RpcError("closed control stream")),
    ("read_grpc_client_inputs", grpc.RpcError("closed data stream")),
    ("run_worker_1-1", ValueError("fault in a worker")),
    ("host_program", grpc.RpcError("fault in the host program")),
]:
    thread = threading.Thread(target=raise_error, args=[error], name=name)
    thread.start()
    thread.join()
server.stop(0)
"""


def test_only_closed_worker_streams_print_no_traceback():
    stderr = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stderr
    assert "closed" not in stderr
    assert "fault in a worker" in stderr
    assert "fault in the host program" in stderr
