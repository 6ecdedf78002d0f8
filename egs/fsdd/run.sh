#!/usr/bin/env bash
# Spoken digits of six speakers: recognition; with other configs, five tasks or questions.
set -euo pipefail

recipe=$(dirname "$0")
exec "${recipe}/../TEMPLATE/speechlm.sh" --recipe "${recipe}" "$@"
