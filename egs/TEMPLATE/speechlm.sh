#!/usr/bin/env bash
# The stages of every recipe. A recipe's run.sh hands over to this script.
#
# To add a stage, copy this file into your recipe's folder, where it is used in place of this one.
# Write a block like those below, with a number in between, such as 1.5; see docs/stages.md.
# shellcheck disable=SC2154  # stages.sh and cmd.sh set the variables.
set -euo pipefail

# shellcheck disable=SC2034  # parse_options.sh reads it.
help_message="usage: run.sh [options]

stages: 1 prepare, 2 validate, 3 train_tokenizers, 4 tokenize, 5 train, 6 export, 7 decode,
        8 score, 9 pack

  --stage N, --stop_stage N   first and last stage, by number or name
  --corpus DIR                the raw corpus, or its URL; else its variable in db.sh; else a download
  --workdir DIR               where data/, dump/ and exp/ go; default: the recipe's folder
  --config FILE               the experiment; default: conf/default.yaml
  --set KEY=VALUE             change one of its settings; may be repeated
  --tag NAME                  the folder under exp/; default: the config's name
  --decode_tag NAME           stages 7 and 8 write to exp/<tag>/decode_NAME/
  --ngpu N, --nproc N         accelerators, or CPU ranks, on each node
  --num_nodes N               nodes to train on
  --nj N                      parallel jobs in stages 2, 4 and 7; default: one a core
  --train_set NAME, --valid_set NAME, --test_sets 'NAME ...'   folders under data/
  --allow_commands true       run the commands in this corpus's wav.scp
  --dry_run true              only check, and print what each stage would do and need
  --local_data_opts '...'     passed on to local/data.sh"

# The shared files are beside this folder in a checkout, and else in the installed package.
template=${SPEECHLM_TEMPLATE:-$(dirname "$0")/../TEMPLATE}
if [[ ! -f ${template}/../../utils/stages.sh ]]; then
    template=$("${SPEECHLM_BIN:+${SPEECHLM_BIN}/}python3" -m speechlm.bin.init --where)
fi

# Reads the options and cmd.sh, and checks the request before any work. It sets ${nj}, ${dumpdir},
# ${expdir}, ${resultdir} (the same, but for --decode_tag) and ${run}, a file that holds the options
# and the config as they are now.
# shellcheck source=utils/stages.sh
. "${template}/../../utils/stages.sh"

# run_stage starts the command after the stage's number, unless that stage is up to date.

if stage_selected 1; then
    log "Stage 1: prepare"
    run_stage 1 "${local_cmd}" "${dumpdir}/log/prepare.job.log" \
        python3 -m speechlm.bin.prepare_data "${run}"
fi

if stage_selected 2; then
    log "Stage 2: validate"
    run_stage 2 "${local_cmd}" "${dumpdir}/log/validate.job.log" \
        python3 -m speechlm.bin.validate_data "${run}"
fi

if stage_selected 3; then
    log "Stage 3: train_tokenizers"
    run_stage 3 "${local_cmd}" "${dumpdir}/log/train_tokenizers.job.log" \
        python3 -m speechlm.bin.train_tokenizers "${run}"
fi

if stage_selected 4; then
    log "Stage 4: tokenize"
    # Fewer jobs start if there is less work. With --ngpu, one that runs a network gets --gpu 1.
    run_stage 4 "${train_cmd}" JOB=1:"${nj}" "${dumpdir}/log/tokenize.JOB.log" \
        python3 -m speechlm.bin.tokenize_data "${run}" --job JOB
fi

if stage_selected 5; then
    log "Stage 5: train"
    # The runner also gets --gpu, --num-threads and --num-nodes from --ngpu, --nproc, --num_nodes.
    run_stage 5 "${cuda_cmd}" "${expdir}/log/train.${attempt}.log" \
        python3 -m speechlm.bin.train_model "${run}"
fi

if stage_selected 6; then
    log "Stage 6: export"
    run_stage 6 "${local_cmd}" "${expdir}/log/export.job.log" \
        python3 -m speechlm.bin.export_model "${run}"
fi

if stage_selected 7; then
    log "Stage 7: decode"
    # Fewer jobs start if there is less work. With --ngpu, each gets --gpu 1.
    run_stage 7 "${decode_cmd}" JOB=1:"${nj}" "${resultdir}/log/decode.JOB.log" \
        python3 -m speechlm.bin.decode_data "${run}" --job JOB
fi

if stage_selected 8; then
    log "Stage 8: score"
    # This is local_cmd. With --ngpu, speech is judged through decode_cmd, with --gpu 1.
    run_stage 8 "${score_cmd}" "${resultdir}/log/score.job.log" \
        python3 -m speechlm.bin.score_outputs "${run}"
fi

if stage_selected 9; then
    log "Stage 9: pack"
    run_stage 9 "${local_cmd}" "${expdir}/log/pack.job.log" \
        python3 -m speechlm.bin.pack_model "${run}"
fi

print_summary
