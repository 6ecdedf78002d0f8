"""Stage 9 of speechlm.sh: pack the model and its results."""

from speechlm.bin.job import run_whole
from speechlm.stages import s9_pack

if __name__ == "__main__":
    run_whole(s9_pack.execute)
