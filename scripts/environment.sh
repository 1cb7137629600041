# Sourced by the other scripts. `use_environment EXTRA [REQUIREMENTS_FILE]` sets PYTHON to an
# interpreter that meets both: the active one if it does, or else one made in .venv, which then
# becomes the active one. It fails if they cannot be installed.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_extra() {
    "$PYTHON" "$ROOT/scripts/check_extra.py" "$@"
}

use_environment() {
    export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
    # Many processes import torch and transformers, which is slow without cached bytecode.
    unset PYTHONDONTWRITEBYTECODE
    PYTHON=python3
    has_extra "$@" 2>/dev/null && return
    PYTHON="$ROOT/.venv/bin/python"
    if ! has_extra "$@" 2>/dev/null; then
        echo "Installing shardq[$1] into $ROOT/.venv" >&2
        [ -x "$PYTHON" ] || python3 -m venv "$ROOT/.venv" || return
        # Python compiles the few modules that are imported; pip would spend minutes on all.
        "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile \
            --editable "$ROOT[$1]" ${2:+--requirement "$2"} || return
    fi
    export PATH="$ROOT/.venv/bin:$PATH"
}
