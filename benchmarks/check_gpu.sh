#!/usr/bin/env bash
# Runs every CUDA check and timing with the Python on the PATH. Further arguments go to benchmarks.images.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || exit
status=0
"$python" -m pytest --quiet -s -m cuda tests/inference/test_gpu_loading.py tests/inference/backends/test_kernels.py \
    tests/pipelines/test_precisions.py || status=1
"$python" -m benchmarks.ablations --device cuda || status=1
"$python" -m benchmarks.images --device cuda --rounds 1 --interfaces pipeline pool "$@" || status=1
exit $status
