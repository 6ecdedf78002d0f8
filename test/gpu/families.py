"""A tiny experiment of each kind of model, with random weights, for a process of its own."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from machine import REPO

from speechlm import SpeechLM
from speechlm.formats.datadir.tables import read_table
from speechlm.stages.common import pipeline

sys.path.append(str(REPO / "test" / "helpers"))
import live
import tiny
import tiny_audio_llms
import toy
from simulated_gpu import simulated_gpu

# By the check's name, which of `tiny.settings` it takes.
TINY = {"padded": "openai-gpt", "encoder": "trainable_wav2vec2", "masked_lm": "bert"}


def prepare(name, folder):
    """Tokenizes it, and writes the overrides of its config."""
    folder.mkdir()
    if name == "streaming":
        live.write_corpus(folder)
        overrides = []
    elif name == "audio_llm":
        tiny_audio_llms.write_corpus(folder)
        overrides = [f"model.pretrained={tiny_audio_llms.save('qwen2_audio', folder / 'source')}"]
    else:
        toy.write_plain_workdir(folder)
        overrides = tiny.settings(tiny.save_all(folder / "source"))[TINY.get(name, name)]
        overrides += ["model.whisper.language=en"] * (name == "whisper")
    toy.tokenize(folder, *overrides)
    (folder / "overrides.json").write_text(json.dumps(overrides))


def answers(device, folder, experiment, overrides):
    """Exports it, and writes the answers of the CPU, and those of the device to several threads."""
    pipeline.execute(toy.make_run(folder, *overrides, experiment=experiment), 6)
    test = folder / "data" / "test"

    def ask(place, precision, threads):
        model = SpeechLM.from_pretrained(experiment / "model", device=place, precision=precision)

        def answer(key):
            if "mlm" in model.tasks:
                text = read_table(test / "text")[key]
                return model.generate("mlm", text, start="red [MASK]").output
            limit = {} if model.can_listen else {"max_frames": 8}
            return model.transcribe(read_table(test / "wav.scp")[key], **limit)

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(answer, read_table(test / "text")))

    found = {"cpu": ask("cpu", "fp32", 1)}
    with simulated_gpu() if device == "cpu" else nullcontext():
        found |= {precision: ask("cuda", precision, 4) for precision in ("fp32", "auto")}
    (folder / "answers.json").write_text(json.dumps(found))
