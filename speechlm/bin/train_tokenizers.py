"""Stage 3 of speechlm.sh: train the tokenizers."""

from speechlm.bin.job import run_whole
from speechlm.stages import s3_train_tokenizers

if __name__ == "__main__":
    run_whole(s3_train_tokenizers.execute)
