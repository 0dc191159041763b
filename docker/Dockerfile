# A GPU worker for Dataflow and Flink. From the repository's root: docker build -f docker/Dockerfile -t faceworth .
# The launcher must have the same Python and Beam. torch's wheels bring CUDA, and the host brings the driver.
FROM python:3.14-slim-trixie

# Triton builds the launcher of the GPU kernels when a worker starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists

COPY docker/requirements.txt /tmp/
RUN pip install --no-cache-dir --no-deps -r /tmp/requirements.txt

COPY pyproject.toml setup.py README.md /tmp/source/
COPY faceworth /tmp/source/faceworth
RUN pip install --no-cache-dir --no-deps /tmp/source && rm -r /tmp/source \
    && python -c "import faceworth.inference.gpu.loading"

COPY --from=apache/beam_python3.14_sdk:2.77.0 /opt/apache/beam /opt/apache/beam

# Dataflow mounts the driver at /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
