#!/usr/bin/env bash
# Read English audiobooks. Each config names the subsets that it uses.
set -euo pipefail

recipe=$(dirname "$0")
exec "${recipe}/../TEMPLATE/speechlm.sh" --recipe "${recipe}" "$@"
