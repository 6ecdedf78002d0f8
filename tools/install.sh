#!/usr/bin/env bash
# Makes tools/venv, or brings it up to date. Returns at once when there is nothing to do.
#
#   tools/install.sh [EXTRA...]   extras of setup.py to add, such as test or wandb
#
#   PYTHON          the interpreter to build it from; default: the first 3.11 or 3.12 on PATH
#   TORCH           pip's arguments for torch, to choose a build: "torch --index-url URL"
#   SPEECHLM_VENV   another place for the environment
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SPEECHLM_VENV:-${root}/tools/venv}
constraints=${root}/tools/constraints.txt
wanted="$(cat "${root}/setup.py" "${constraints}" | cksum) ${root}"

is_installed() { [[ $(cat "${venv}/.installed-$1" 2> /dev/null) == "${wanted}" ]]; }
is_complete() {
    for extra in base "$@"; do is_installed "${extra}" || return 1; done
}
if is_complete "$@"; then exit 0; fi

find_python() {
    for python in ${PYTHON:-python3 python3.11 python3.12}; do
        if "${python}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
            echo "${python}"
            return
        fi
    done
    echo "error: speechlm needs Python 3.11 or newer. Install it, or name it in PYTHON." >&2
    return 2
}
python=$(find_python)

# Two runs started together take turns; the lock belongs to this shell's descriptor.
mkdir -p "${venv}"
exec 9> "${venv}/.lock"
"${python}" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
if is_complete "$@"; then exit 0; fi

log=${venv}/install.log
echo "Installing into ${venv}. This takes a few minutes, once. Log: ${log}" >&2
step() {
    echo "  $1" >&2
    shift
    if ! "$@" >> "${log}" 2>&1; then
        tail -n 20 "${log}" >&2
        echo "error: the installation failed; the cause is above, and in ${log}" >&2
        exit 2
    fi
}
pip=("${venv}/bin/python" -m pip install --disable-pip-version-check)
extras=$(IFS=, && echo "$*")

# A moved environment keeps its old path in its scripts.
if ! grep -qsF "${venv}" "${venv}/bin/pip"; then
    rm -rf "${venv}"/.installed-* "${venv:?}/bin" "${venv:?}/lib"
    step "a virtual environment" "${python}" -m venv "${venv}"
fi
if [[ -n ${TORCH:-} ]]; then
    read -ra torch <<< "${TORCH}"
    step "torch" "${pip[@]}" "${torch[@]}"
elif ! "${venv}/bin/python" -m pip show --quiet torch 2> /dev/null; then
    step "torch" "${pip[@]}" torch==2.13.0
fi
# DeepSpeed builds none of its compiled ops, so no compiler is needed.
cd "${root}"
DS_BUILD_OPS=0 step "speechlm and its dependencies" \
    "${pip[@]}" --use-pep517 --constraint tools/constraints.txt --editable ".${extras:+[${extras}]}"
# Only for AbsIterFactory. Its own pins conflict with torch's.
if ! "${venv}/bin/python" -m pip show --quiet espnet 2> /dev/null; then
    step "ESPnet's base class" "${pip[@]}" --no-deps espnet==202511
fi
# The tests stay with the usual numpy, which its pin would replace. The extra has what else it needs.
if [[ ,${extras}, == *,test,* ]]; then
    step "Voxtral's tokenizer" "${pip[@]}" --constraint tools/constraints.txt --no-deps mistral-common
    # Its interpreter runs the GPU's kernels in the tests. A torch for GPUs brings its own version.
    if ! "${venv}/bin/python" -m pip show --quiet triton 2> /dev/null; then
        step "Triton" "${pip[@]}" triton==3.7.1
    fi
fi
for extra in base "$@"; do echo "${wanted}" > "${venv}/.installed-${extra}"; done
