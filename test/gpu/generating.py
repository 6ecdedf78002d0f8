"""The checks of decoding that run in a process of their own."""

import json
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
import transformers
from machine import REPO

from speechlm import SpeechLM
from speechlm.generate.hypothesis import Bounds
from speechlm.generate.scheduler import Scheduler
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.predictor import CausalPredictor
from speechlm.models.preflight import network_over
from speechlm.nn.precision import set_precision
from speechlm.sequence.builder import TokenSequence

sys.path.append(str(REPO / "test" / "helpers"))
import decoding
import tiny
import toy
from simulated_gpu import simulated_gpu


def answers(device, folder):
    """Writes those of the CPU and of the device in fp32, with the device's number of replays."""
    folder.mkdir()
    torch.manual_seed(0)
    tiny.save_whisper(folder / "whisper")
    clips = [(toy.say(text.split(), "ann"), toy.RATE) for text in toy.random_sentences(12, 0)]

    def ask(place, precision="fp32"):
        found = []
        for name in (REPO / "test/fixtures/formats_1/model", folder / "whisper"):
            model = SpeechLM.from_pretrained(name, device=place, precision=precision)
            for options in ({}, {"beam_size": 3}, {"temperature": 0.5}):
                found += model.transcribe(clips, max_frames=8, **options)
        return found

    results, replays = {"cpu": ask("cpu")}, []
    with simulated_gpu() if device == "cpu" else nullcontext():
        graphs, replay = torch.cuda.CUDAGraph, torch.cuda.CUDAGraph.replay
        with mock.patch.object(graphs, "replay", lambda graph: replays.append(replay(graph))):
            results |= {"fp32": ask("cuda"), "bf16": ask("cuda", "bf16")}
    (folder / "answers.json").write_text(json.dumps(results | {"replays": len(replays)}))


def speeds(turn, now, device, sizes, batches, prompt_length, tokens):
    """By batch size: new tokens a second, for us and for `generate` with a static cache."""
    config = transformers.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    backbone = transformers.LlamaForCausalLM(config).eval()
    theirs = transformers.LlamaForCausalLM(type(config)(**config.to_dict())).eval()
    theirs.to(device, torch.bfloat16)
    model = network_over(backbone, CausalConfig(pretrained="llama")).eval()
    set_precision(model, "bf16", torch.device(device))
    scheduler = Scheduler(lambda: CausalPredictor(model))
    ids = np.random.default_rng(0).integers(1, config.vocab_size, (max(batches), prompt_length))

    def ours(count):
        prompts = [TokenSequence([model.vocabulary.rows("text", x[:, None])], []) for x in ids]
        limit = Bounds(tokens, tokens, decoding.NOTHING)
        outputs = [decoding.causal_output(model, "text", [one], limit) for one in prompts[:count]]
        future = scheduler.submit((one for one in [outputs]), count)
        scheduler.run()
        future.result()

    def peer(count):
        given = torch.from_numpy(ids[:count]).to(device)
        options = {"max_new_tokens": tokens, "cache_implementation": "static"}
        theirs.generate(given, attention_mask=torch.ones_like(given), **options)

    for count in batches:  # The peer compiles its step.
        peer(count)
    turn()
    rates = {}
    for count in batches:
        for side in (ours, peer):
            side(count)
            side(count)  # The peer's graphs are recorded in a second call.
            start = now()
            side(count)
            rates[f"{side.__name__}_{count}"] = count * tokens / (now() - start)
    read = sum(one.nbytes for name, one in backbone.named_parameters() if "embed" not in name)
    return rates | {"weight_bytes": read}
