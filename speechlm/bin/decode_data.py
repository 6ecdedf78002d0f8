"""Stage 7 of speechlm.sh: decode one job's share of the test sets."""

from speechlm.bin.job import run_share
from speechlm.stages import s7_decode

if __name__ == "__main__":
    run_share(s7_decode.job)
