#!/usr/bin/env bash
# Stage 1: local/data.sh CORPUS OUT STORE [--seed N] [--fetch-urls]
#
# Writes the Kaldi directories OUT/train, OUT/valid and OUT/test from anything that
# `speechlm prepare` reads (docs/data.md). For another layout, replace the last line. OUT is
# renamed afterwards, so no path may point into it; put downloads and new audio in STORE.
set -euo pipefail

if [ $# -lt 3 ] || [ -z "$1" ]; then
    echo "error: no corpus was given. Pass --corpus with a folder of recordings," \
        "a manifest or a Kaldi directory." >&2
    exit 2
fi

exec python3 -m speechlm.bin.prepare --split "$1" "$2" --downloads "$3" "${@:4}"
