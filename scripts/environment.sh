# Sourced by the scripts beside it. PYTHON chooses the interpreter, and TORCH the torch release:
# a version, or "newest".

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PINNED=2.13.0
TORCH=${TORCH:-$PINNED}
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts would compile the package anew
python=python  # what `launch` runs

# install ARGUMENTS: as for `pip install`, in the active environment. Beside the pinned torch it
# uses uv, whose cache lets environments share the gigabytes of a CUDA build.
install() {
    if [[ $TORCH == "$PINNED" ]]; then
        python -m pip install --quiet "$@"
    else
        python -m uv pip install --quiet --compile-bytecode --python "$(command -v python)" "$@"
    fi
}

# activate FOLDER: make that environment if need be, with the chosen torch, which sets $torch.
activate() {
    [[ -x $1/bin/python ]] || "${PYTHON:-python3}" -m venv "$1"
    export PATH="$1/bin:$PATH"
    [[ $TORCH == "$PINNED" || -x $1/bin/uv ]] || python -m pip install --quiet uv
    if [[ $TORCH == newest ]]; then
        install --upgrade-package torch torch
    elif ! compgen -G "$1/lib/*/site-packages/torch-*.dist-info" >/dev/null; then
        install "torch==$TORCH"
    fi
    torch=torch==$(python -c "from importlib.metadata import version; print(version('torch'))")
    [[ $TORCH != newest ]] || echo "The newest torch is ${torch#*==}." >&2
}

# use_environment NAME EXTRAS [PINS]: activate .venv-NAME-TORCH, after installing whatever it lacks.
use_environment() {
    local folder="$ROOT/.venv-$1-$TORCH"
    [[ -d $folder ]] || echo "Setting up ${folder##*/}. This takes a few minutes, once." >&2
    activate "$folder"
    if ! cmp -s "$ROOT/pyproject.toml" "$folder/installed-$2"; then
        install "$torch" --editable "$ROOT[$2]" "${@:3}"
        cp "$ROOT/pyproject.toml" "$folder/installed-$2"
    fi
}

# launch RANKS SCRIPT [ARGUMENTS]
launch() {
    OMP_NUM_THREADS=1 "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
        --nproc-per-node="$1" "${@:2}"
}
