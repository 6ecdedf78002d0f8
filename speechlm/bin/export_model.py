"""Stage 6 of speechlm.sh: export the best checkpoints."""

from speechlm.bin.job import run_whole
from speechlm.stages import s6_export

if __name__ == "__main__":
    run_whole(s6_export.execute)
