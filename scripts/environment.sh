# Sourced by the other scripts. `environment DIR PIP-ARGUMENTS...` makes a virtual environment
# with this package in it, or brings it up to date.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Python compiles only the modules that are imported, and keeps them. pip would compile them all.
unset PYTHONDONTWRITEBYTECODE

environment() {
    local dir=$1 python=${PYTHON:-python3} stamp
    shift
    stamp="$(cksum <"$root/pyproject.toml") $*"
    [ "$(cat "$dir/installed" 2>/dev/null)" = "$stamp" ] && return
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "mlip-muon needs Python 3.11 or later. Set PYTHON to one." >&2
        exit 2
    fi
    echo "Installing into $dir ..." >&2
    "$python" -m venv "$dir"
    local pip=("$dir/bin/python" -m pip install --quiet --no-compile) torch=${TORCH:-torch==${release:-2.13.0}}
    if [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && [ -z "${TORCH:-}" ]; then
        # The default build brings gigabytes of CUDA. Ask pip's own sources first, then PyTorch's.
        "${pip[@]}" "$torch+cpu" 2>/dev/null ||
            "${pip[@]}" --retries 1 --index-url https://download.pytorch.org/whl/cpu "$torch" ||
            echo "No CPU build of torch could be had, so the full one is installed." >&2
    fi
    "${pip[@]}" "$torch" "$@"
    echo "$stamp" >"$dir/installed"
}

large_environment() {
    environment "$root/.venv-large" "fairchem-core==2.24.*" "mattersim>=1.2.3,<1.3" pytest hypothesis
    # MatterSim asks for torchvision and does not use it. Beside torch's CPU build, it breaks torchmetrics.
    "$root/.venv-large/bin/python" -m pip uninstall --quiet --yes torchvision
}
