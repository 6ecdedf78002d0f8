#!/usr/bin/env bash
# Spelt names, addresses and numbers: from scratch, with Whisper, or with a language model.
set -euo pipefail

recipe=$(dirname "$0")
exec "${recipe}/../TEMPLATE/speechlm.sh" --recipe "${recipe}" "$@"
