#!/usr/bin/env bash
# Gradescope runs this once, as root, when it builds the autograder's image.
set -euo pipefail
umask 022 # students' code runs as another user, who has to read Python

version=@PYTHON@
torch=@TORCH@
# An index to take torch from. If there is none, uv knows where PyTorch keeps its CPU builds.
index=${TORCH_INDEX:-}
python=${PYTHON:-python$version}
source=/autograder/source
home=/opt/ddpgrade

chmod 700 /autograder

# Ubuntu 22.04's own python3.11 is a release candidate. Gradescope needs python3 to stay as it is.
if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info.releaselevel != "final")' 2>/dev/null; then
    "$python" -m venv "$home/venv"
else
    echo "This image has no usable $python, so uv fetches one."
    python3 -m pip install --no-cache-dir --upgrade --target "$home/uv" uv
    UV_PYTHON_INSTALL_DIR=$home/python "$home/uv/bin/uv" venv --no-cache --no-project \
        --managed-python --python "$version" "$home/venv"
    "$home/venv/bin/python" -m ensurepip
fi

pip_install() {
    "$home/venv/bin/python" -m pip install --no-cache-dir --disable-pip-version-check "$@"
}

install_torch() {
    if [ -n "$index" ]; then
        pip_install --no-deps --retries 1 --timeout 15 --index-url "$index" "$torch"
    else
        pip_install uv && UV_HTTP_RETRIES=1 "$home/venv/bin/python" -m uv pip install --no-cache \
            --python "$home/venv/bin/python" --no-deps --torch-backend cpu "$torch"
    fi
}

install_torch || echo "$torch comes from pip's usual index, perhaps as a CUDA build of several GB."
wanted=("$torch" "$source"/ddplab-*.whl --requirement "$source/requirements.txt")
if ! pip_install --constraint "$source/constraints.txt" "${wanted[@]}"; then
    echo "The versions of the machine that wrote this zip can't be installed. pip chooses others."
    pip_install "${wanted[@]}"
fi

bash "$source/run_autograder" --self-test
