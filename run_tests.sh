#!/usr/bin/env bash
# Run every test, installing what is missing. Arguments go to pytest, such as --slow.
# WORLD_SIZES sets the numbers of ranks for the distributed tests.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
if ! use_environment test; then
    echo "Could not install, so the tests run with python3 as it is." >&2
    PYTHON=python3
    has_extra test || true
fi
cd "$ROOT"

export PYTHON OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# The part is "unit" or a number of ranks, and leads each line of its output.
run_part() {
    local part=$1
    shift
    if [ "$part" = unit ]; then
        "$PYTHON" -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile \
            --ignore tests/distributed "$@"
    else
        # Native output is not captured: a rank that aborts would take its message with it.
        "$PYTHON" -m torch.distributed.run --standalone --nproc-per-node "$part" \
            -m pytest -q -p no:cacheprovider --capture=sys tests/distributed "$@"
    fi 2>&1 | while IFS= read -r line || [ -n "$line" ]; do
        printf '[%s] %s\n' "$part" "$line"
    done
    return "${PIPESTATUS[0]}"
}
export -f run_part

# Parts run side by side where each can have several cores. The longest start first.
lanes=$(($(getconf _NPROCESSORS_ONLN) / 8 + 1))
[[ "$*" != *--record* ]] || lanes=1 # A part then reads what the earlier ones ran.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
if ! printf '%s\n' unit ${WORLD_SIZES:-2 3 1 4} |
    xargs -P "$lanes" -I @PART@ bash -c 'run_part "$@"' run_part @PART@ "$@" | tee "$log"; then
    # Later parts print enough to bury an earlier one's failure.
    echo "Failed:"
    grep -E '^\[\w+\] (FAILED|ERROR|=== rank [0-9]+ failed) ' "$log" || echo "No test was named: see above."
    exit 1
fi
