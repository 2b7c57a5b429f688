#!/usr/bin/env bash
# Runs the GPU's tests and then the benchmark, in at most eight minutes. It needs 16 cores, and downloads nothing.
# Usage: benchmarks/gpu.sh [folder for the results]
set -uo pipefail
out=$(realpath -m "${1:-build/gpu}")
mkdir -p "$out"
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD HF_HUB_OFFLINE=1
python=${PYTHON:-python3}

# An interrupt, unlike a termination, lets pytest report the tests that it has run.
timeout -s INT -k 10 125 "$python" -m pytest -n 14 -q -ra -k "cuda or gpu" -m "not slow and not install" 2>&1 | tee "$out/tests.txt"
tests=$?
# Each of the workloads that compile at once would otherwise start a compiler on every core.
TORCHINDUCTOR_COMPILE_THREADS=1 timeout -k 5 $((470 - SECONDS)) \
  "$python" -m benchmarks --device cuda --jobs 22 --seconds 1 --out "$out" 2>&1 | tee "$out/benchmark.txt"
exit $(($? || tests))
