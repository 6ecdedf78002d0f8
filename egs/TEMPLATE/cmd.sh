# shellcheck shell=bash
# Where jobs run; see docs/clusters.md. Choose here, or for one run: cmd_backend=slurm ./run.sh
#
#   train_cmd    tokenizing
#   cuda_cmd     training, which may ask for GPUs or several nodes
#   decode_cmd   decoding; with --ngpu, also scoring speech
#   local_cmd    the other stages. Some of them download, which a cluster's nodes often cannot.
#
# Each is a runner from utils/ followed by its options, for instance
#   cuda_cmd="slurm.py --config /home/me/slurm.conf --time 24:00:00 --num-threads 32 --mem 4G"
cmd_backend=${cmd_backend:-local}
export local_cmd="run.py"

case "${cmd_backend}" in
    local)
        export train_cmd="run.py"
        export cuda_cmd="run.py"
        export decode_cmd="run.py"
        ;;
    slurm)
        export train_cmd="slurm.py"
        export cuda_cmd="slurm.py"
        export decode_cmd="slurm.py"
        ;;
    *)
        echo "error: cmd_backend is '${cmd_backend}'; set it to local or slurm." >&2
        return 2
        ;;
esac
