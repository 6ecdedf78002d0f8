"""Stage 2 of speechlm.sh: check each set in data/."""

from speechlm.bin.job import run_whole
from speechlm.stages import s2_validate

if __name__ == "__main__":
    run_whole(s2_validate.execute)
