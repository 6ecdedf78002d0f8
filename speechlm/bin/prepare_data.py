"""Stage 1 of speechlm.sh: run the recipe's local/data.sh."""

from speechlm.bin.job import run_whole
from speechlm.stages import s1_prepare

if __name__ == "__main__":
    run_whole(s1_prepare.execute)
