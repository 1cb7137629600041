# Sourced by the other scripts. `use_environment EXTRA` sets PYTHON to an interpreter that has
# shardq's EXTRA dependencies: the active one if it does, or else one made in .venv.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_extra() {
    "$1" "$ROOT/scripts/check_extra.py" "$2" >/dev/null 2>&1
}

use_environment() {
    export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
    # Many processes import torch and transformers, which is slow without cached bytecode.
    unset PYTHONDONTWRITEBYTECODE
    PYTHON=python3
    has_extra "$PYTHON" "$1" && return
    PYTHON="$ROOT/.venv/bin/python"
    has_extra "$PYTHON" "$1" && return
    echo "Installing shardq[$1] into $ROOT/.venv" >&2
    [ -x "$PYTHON" ] || python3 -m venv "$ROOT/.venv"
    # Python compiles the few modules that are imported; pip would spend minutes on all.
    "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile --editable "$ROOT[$1]"
}
