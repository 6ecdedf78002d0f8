#!/usr/bin/env bash
# The stages of every recipe. A recipe's run.sh hands over to this script.
set -euo pipefail

# shellcheck disable=SC2034  # parse_options.sh reads it.
help_message="usage: run.sh [options]

stages: 1 prepare, 2 validate, 3 train_tokenizers, 4 tokenize, 5 train, 6 export, 7 decode,
        8 score, 9 pack

  --stage N, --stop_stage N   first and last stage, by number or name
  --corpus DIR                the raw corpus; else its variable in db.sh; else a download
  --workdir DIR               where data/, dump/ and exp/ go; default: the recipe's folder
  --config FILE               the experiment; default: conf/default.yaml
  --set KEY=VALUE             change one of its settings; may be repeated
  --tag NAME                  the folder under exp/; default: the config's name
  --ngpu N, --nproc N         accelerators, or CPU ranks, on each node
  --num_nodes N               nodes to train on
  --nj N                      parallel jobs in stages 2, 4 and 7; default: one a core
  --train_set NAME, --valid_set NAME, --test_sets 'NAME ...'   folders under data/
  --allow_commands true       run the commands in this corpus's wav.scp
  --local_data_opts '...'     passed on to local/data.sh"

template=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
option_names=(recipe stage stop_stage corpus workdir config tag ngpu nproc num_nodes nj
    train_set valid_set test_sets local_data_opts allow_commands set)
for name in "${option_names[@]}"; do printf -v "${name}" ""; done
recipe="" corpus="" set=()
. "${template}/../../utils/parse_options.sh"
if [[ $# -gt 0 ]]; then
    echo "error: '$1' is not an option. Options look like --stage 3; see --help." >&2
    exit 2
fi
recipe=$(cd "${recipe:-.}" && pwd)

# A recipe from `speechlm init` names the Python that it was made with.
if [[ -z ${SPEECHLM_BIN:-} ]]; then "${template}/../../tools/install.sh"; fi
# A recipe's own copy of one of these comes after the shared one, and so overrides it.
for file in path.sh cmd.sh db.sh; do
    # shellcheck disable=SC1090
    . "${template}/${file}"
    # shellcheck disable=SC1090
    if [[ -f ${recipe}/${file} ]]; then . "${recipe}/${file}"; fi
done
variable=$(basename "${SPEECHLM_RECIPE:-${recipe}}" | tr '[:lower:]' '[:upper:]')
if [[ -z ${corpus} && ${variable} =~ ^[A-Z][A-Z0-9_]*$ ]]; then corpus=${!variable:-}; fi

options=()
for name in "${option_names[@]}" train_cmd cuda_cmd decode_cmd; do
    if [[ ${name} != set && -n ${!name} ]]; then options+=("--${name}=${!name}"); fi
done
for setting in ${set[@]+"${set[@]}"}; do options+=("--set=${setting}"); done

exec python3 -m speechlm.bin.stage run "${options[@]}" < /dev/null
