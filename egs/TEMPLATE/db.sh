# shellcheck shell=bash
# Where the raw corpora are. --corpus comes first, then the environment, then the path written
# after ":-" below. A recipe whose variable is empty downloads its corpus.

# The Free Spoken Digit Dataset: the repository, or its recordings/ folder.
export FSDD=${FSDD:-}
# AN4, the WAV or the SPHERE edition: the folder with etc/ and wav/.
export AN4=${AN4:-}
# LibriSpeech: the folder with train-clean-100/, test-clean/ or any other of its subsets.
export LIBRISPEECH=${LIBRISPEECH:-}
# Asterisk's core sounds in en, es, fr, it and ru: packages or tarballs, packed or unpacked.
export ASTERISK=${ASTERISK:-}
# LJ Speech: LJSpeech-1.1/, or the folder that holds it.
export LJSPEECH=${LJSPEECH:-}
# One language of Common Voice: the folder with clips/ and train.tsv.
export COMMONVOICE=${COMMONVOICE:-}
