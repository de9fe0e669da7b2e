# Sourced by the scripts beside it. PYTHON chooses the interpreter, and TORCH the torch release.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TORCH=${TORCH:-2.13.0}
python=python  # what `launch` runs

# use_environment NAME EXTRAS [PINS]: activate .venv-NAME-TORCH, after installing whatever it lacks.
use_environment() {
    local folder="$ROOT/.venv-$1-$TORCH"
    if ! cmp -s "$ROOT/pyproject.toml" "$folder/installed-$2"; then
        echo "Setting up ${folder##*/}. This takes a few minutes, once." >&2
        "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/python" -m pip install --quiet "torch==$TORCH"
        "$folder/bin/python" -m pip install --quiet "torch==$TORCH" --editable "$ROOT[$2]" "${@:3}"
        cp "$ROOT/pyproject.toml" "$folder/installed-$2"
    fi
    export PATH="$folder/bin:$PATH"
}

# launch RANKS SCRIPT [ARGUMENTS]
launch() {
    OMP_NUM_THREADS=1 "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
        --nproc-per-node="$1" "${@:2}"
}
