#!/usr/bin/env bash
# Stage 1: data.sh CORPUS OUT STORE [options]; --help lists the options.
set -euo pipefail

exec python3 "$(dirname "$0")/prepare.py" "$@"
