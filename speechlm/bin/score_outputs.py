"""Stage 8 of speechlm.sh: score what was decoded."""

from speechlm.bin.job import run_whole
from speechlm.stages import s8_score

if __name__ == "__main__":
    run_whole(s8_score.execute)
