#!/usr/bin/env bash
# Runs the tests, installing what they need first. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${SPEECHLM_BIN:-} ]]; then tools/install.sh test; fi
. egs/TEMPLATE/path.sh
# Hundreds of processes start, and each would compile the sources again.
unset PYTHONDONTWRITEBYTECODE
# Three workers keep two cores busy, since many tests wait. A file's tests share their fixtures.
exec python3 -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@"
