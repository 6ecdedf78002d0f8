"""Counts the conversations to which a model, and its export as a Voxtral, give the same answer.

python benchmarks/voxtral_in_transformers.py MODEL VOXTRAL DIALOGUE_JSONL
"""

import json
import sys
from pathlib import Path

from transformers import AutoProcessor, VoxtralForConditionalGeneration

from speechlm import SpeechLM
from speechlm.formats.audio import load_audio_file
from speechlm.formats.datadir.messages import parse_row

RATE, MOST_TOKENS = 16000, 30


def question(row, clip):
    """The first turn of the user's. `clip` makes a part's audio from its samples."""
    parts = []
    for role, modality, value in parse_row(row):
        if role != "user":
            break
        content = clip(load_audio_file(value, RATE)) if modality == "audio" else value
        parts.append({"type": modality, modality: content})
    return [{"role": "user", "content": parts}]


def main(model, voxtral, conversations):
    ours, processor = SpeechLM.from_pretrained(model), AutoProcessor.from_pretrained(voxtral)
    theirs = VoxtralForConditionalGeneration.from_pretrained(voxtral)
    pairs = []
    for row in map(json.loads, Path(conversations).read_text().splitlines()):
        inputs = processor.apply_chat_template(
            question(row, lambda samples: samples),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
        )
        inputs.pop("input_features_mask", None)
        ids = theirs.generate(**inputs, max_new_tokens=MOST_TOKENS)
        text = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        own = ours.chat(question(row, lambda samples: (samples, RATE)), max_frames=MOST_TOKENS)
        pairs.append((own, text.strip()))
    same = sum(own == other for own, other in pairs)
    print(f"{same} of {len(pairs)} answers are the same; {len(dict(pairs))} distinct ones")


if __name__ == "__main__":
    main(*sys.argv[1:])
