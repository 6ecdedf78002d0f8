#!/usr/bin/env bash
# The checks that need a GPU; see docs/gpu.md, or --help. It installs and downloads nothing.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

# With this set, a recipe leaves the installation as it is.
export SPEECHLM_BIN=${SPEECHLM_BIN:-${SPEECHLM_VENV:-${root}/tools/venv}/bin}
# shellcheck source=egs/TEMPLATE/path.sh
. "${root}/egs/TEMPLATE/path.sh"
export PYTHONPATH=${root}${PYTHONPATH:+:${PYTHONPATH}} HF_HUB_OFFLINE=1 cmd_backend=local
# The checks run side by side, on one core each.
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
exec python3 "${root}/test/gpu/main.py" "$@"
