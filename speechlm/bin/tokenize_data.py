"""Stage 4 of speechlm.sh: tokenize one job's share of the data."""

from speechlm.bin.job import run_share
from speechlm.stages import s4_tokenize

if __name__ == "__main__":
    run_share(s4_tokenize.job)
