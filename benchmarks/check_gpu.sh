#!/usr/bin/env bash
# Runs every CUDA check and timing within ten minutes, the most informative first: labels of real faces, the rate, the tests.
#
# usage: [PYTHON=python3] [LOG_FILE=check_gpu.log] benchmarks/check_gpu.sh [STEP...]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
# Named one by one, because other test files import OpenVINO, which a GPU machine need not have.
cuda_tests=(tests/inference/{gpu/test_loading,gpu/test_sketch_search,backends/test_kernels,backends/test_torch_conversion}.py)

# usage: run_python SECONDS ARGUMENT... On a timeout, SIGABRT makes Python print each thread's stack to the log.
run_python() {
    timeout --signal=ABRT --kill-after=5 "$1" "$python" "${@:2}"
}

run_step() {
    local pytest=(-m pytest --quiet --capture=no --tb=short -m cuda)
    case $1 in
        labels) run_python 110 "${pytest[@]}" tests/pipelines/test_precisions.py ;;
        rate) run_python 170 -m benchmarks.images photos --device cuda --rounds 1 ;;
        interfaces) run_python 100 -m benchmarks.images photos --device cuda --rounds 0 --interfaces pipeline pool ;;
        tests) run_python 120 "${pytest[@]}" "${cuda_tests[@]}" ;;
        ablations) run_python 70 -m benchmarks.ablations --device cuda ;;
        *) echo "unknown step: $1" && return 2 ;;
    esac
}

run_steps() {
    local step status=0
    run_python 60 -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || return
    for step in "$@"; do
        echo "== $step, from second $SECONDS"
        run_step "$step" || { echo "== $step failed with status $?" && status=1; }
    done
    return $status
}

(($#)) || set -- labels rate interfaces tests ablations
run_steps "$@" 2>&1 | tee "${LOG_FILE:-check_gpu.log}"
