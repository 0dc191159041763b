"""Images read a second from an object store on loopback that answers each request after 30 ms."""

import argparse
import asyncio
import multiprocessing
import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor

from faceworth.inference.hardware import get_cpu_count
from faceworth.readers.images import read_images

LATENCY_SECONDS = 0.03
IMAGE_BYTES = 12_000
CHUNK_SIZE = 64
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % IMAGE_BYTES + bytes(IMAGE_BYTES)


class DelayedResponder(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(LATENCY_SECONDS, self.transport.write, RESPONSE)


async def serve_forever(listener: socket.socket) -> None:
    server = await asyncio.get_running_loop().create_server(DelayedResponder, sock=listener, backlog=1024)
    await server.serve_forever()


def run_server(listener: socket.socket) -> None:
    asyncio.run(serve_forever(listener))


def read_chunk(scheme: str) -> None:
    uris = [f"{scheme}://bucket/{index}.jpg" for index in range(CHUNK_SIZE)]
    assert list(read_images(uris, sizes=[IMAGE_BYTES] * CHUNK_SIZE)) == [bytes(IMAGE_BYTES)] * CHUNK_SIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=100, help=f"read this many chunks of {CHUNK_SIZE} images")
    chunk_count = parser.parse_args().chunks
    listener = socket.create_server(("127.0.0.1", 0))
    endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
    os.environ.update(STORAGE_EMULATOR_HOST=endpoint, AWS_ENDPOINT_URL=endpoint, AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret")
    multiprocessing.Process(target=run_server, args=[listener], daemon=True).start()
    # A GPU worker reads in one process for each core.
    for process_count in sorted({1, get_cpu_count()}):
        with ProcessPoolExecutor(process_count) as pool:
            for scheme in ("gs", "s3"):
                list(pool.map(read_chunk, [scheme] * 4 * process_count))
                start = time.perf_counter()
                list(pool.map(read_chunk, [scheme] * chunk_count))
                rate = chunk_count * CHUNK_SIZE / (time.perf_counter() - start)
                print(f"{scheme}://, {process_count} processes: {rate:,.0f} images/s")


if __name__ == "__main__":
    main()
