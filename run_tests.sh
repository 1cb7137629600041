#!/usr/bin/env bash
# Run every test, installing what is missing. Arguments go to pytest, such as --slow.
# WORLD_SIZES sets the numbers of ranks for the distributed tests.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
use_environment test
cd "$ROOT"

# Dozens of processes import torch and transformers, which is slow without cached bytecode.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
"$PYTHON" -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile \
    --ignore tests/distributed "$@"
for ranks in ${WORLD_SIZES:-1 2 3 4}; do
    echo "Distributed tests, world size $ranks"
    # Native output is not captured: a rank that aborts would take its message with it.
    "$PYTHON" -m torch.distributed.run --standalone --nproc-per-node "$ranks" \
        -m pytest -q -p no:cacheprovider --capture=sys tests/distributed "$@"
done
