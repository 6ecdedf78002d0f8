# shellcheck shell=bash disable=SC2154
# What speechlm.sh does before its first stage, and the functions that its stages call.
# It is sourced with the script's arguments, once `template` names egs/TEMPLATE.

log() { echo "$(date +%H:%M:%S) $*" >&2; }

stage_selected() { awk "BEGIN { exit !(${stage} <= $1 && $1 <= ${stop_stage}) }"; }

# run_stage NUMBER RUNNER [JOB=1:N] LOG PROGRAM...
run_stage() {
    if [[ -z ${up_to_date_until} ]]; then _ask speechlm.bin.stage look_ahead "${run}" "$1"; fi
    if [[ $1 -le ${up_to_date_until} ]]; then
        echo "up to date" >&2
    else
        stoppable python3 -m speechlm.bin.stage launch "${run}" "$@"
    fi
}

print_summary() { stoppable python3 -m speechlm.bin.stage summary "${run}"; }

# stoppable PROGRAM...: a stop signal is passed on to it, and the run then exits with 75.
# It runs in the background, since bash acts on no signal while a foreground command runs.
stoppable() {
    local status=0
    "$@" < /dev/null &
    _child=$!
    while kill -0 "${_child}" 2> /dev/null; do wait "${_child}" || true; done
    wait "${_child}" || status=$?
    _child=""
    if ${_is_stopped}; then exit 75; fi
    return "${status}"
}

_stop() {
    _is_stopped=true
    if [[ -z ${_child} ]]; then exit 75; fi
    kill -TERM "${_child}" 2> /dev/null || true
}

# _ask MODULE ARGUMENT...: sets the variables that it writes to descriptor 3. Its output would not
# do, since a library or a plug-in may print there.
_ask() {
    local file
    file=$(mktemp)
    # shellcheck disable=SC2094  # One descriptor writes and the other reads.
    {
        rm "${file}"
        stoppable python3 -m "$@" || exit
        eval "$(cat <&4)"
    } 3> "${file}" 4< "${file}"
}

template=$(cd "${template}" && pwd)
_arguments=("$@")
option_names=(recipe stage stop_stage corpus workdir config tag decode_tag ngpu nproc num_nodes
    nj train_set valid_set test_sets local_data_opts allow_commands dry_run set)
for name in "${option_names[@]}"; do printf -v "${name}" ""; done
set=()
# shellcheck source=utils/parse_options.sh
. "${template}/../../utils/parse_options.sh"
if [[ $# -gt 0 ]]; then
    echo "error: '$1' is not an option. Options look like --stage 3; see --help." >&2
    exit 2
fi
recipe=$(cd "${recipe:-.}" && pwd)

if [[ $0 -ef ${template}/speechlm.sh && -f ${recipe}/speechlm.sh && ! $0 -ef ${recipe}/speechlm.sh ]]; then
    SPEECHLM_TEMPLATE=${template} exec bash "${recipe}/speechlm.sh" ${_arguments[@]+"${_arguments[@]}"}
fi

# Only a checkout has an installer. A recipe from `speechlm init` names its Python.
_installer=${template}/../../tools/install.sh
if [[ -z ${SPEECHLM_BIN:-} && -f ${_installer} ]]; then "${_installer}"; fi
# A recipe's own copy of one of these comes after the shared one, and so overrides it.
for file in path.sh cmd.sh db.sh; do
    # shellcheck disable=SC1090
    . "${template}/${file}"
    # shellcheck disable=SC1090
    if [[ -f ${recipe}/${file} ]]; then . "${recipe}/${file}"; fi
done
variable=$(basename "${SPEECHLM_RECIPE:-${recipe}}" | tr '[:lower:]' '[:upper:]')
if [[ -z ${corpus} && ${variable} =~ ^[A-Z][A-Z0-9_]*$ ]]; then
    # Only a variable of db.sh counts, or a recipe called "home" would read all of $HOME.
    if grep -qs "\<${variable}=" "${template}/db.sh" "${recipe}/db.sh"; then corpus=${!variable:-}; fi
fi

options=()
for name in "${option_names[@]}"; do
    if [[ ${name} != set && -n ${!name} ]]; then options+=("--${name}=${!name}"); fi
done
for setting in ${set[@]+"${set[@]}"}; do options+=("--set=${setting}"); done

_child="" _is_stopped=false
trap _stop INT TERM HUP USR1
run="" up_to_date_until="" score_gpus=0
_ask speechlm.bin.plan "${options[@]}"
if [[ ${dry_run} == true ]]; then exit 0; fi
# shellcheck disable=SC2034  # speechlm.sh reads it.
if [[ ${score_gpus} == 0 ]]; then score_cmd=${local_cmd}; else score_cmd="${decode_cmd} --gpu 1"; fi

# Starting Python for each stage would make a run with nothing to do slow, so one look ahead tells
# how many are up to date. That holds only until the script runs a command of the user's.
trap 'case ${BASH_COMMAND} in
    "stage_selected "[1-9] | "log "* | "run_stage "*) ;;
    *) up_to_date_until="" ;;
esac' DEBUG
