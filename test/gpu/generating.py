"""The checks of decoding that run in a process of their own."""

import json
import logging
import sys
import traceback
from contextlib import nullcontext
from functools import partial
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
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.fused_llama import fuse_llamas
from speechlm.nn.precision import set_precision
from speechlm.nn.replay import Replayed
from speechlm.sequence.builder import TokenSequence

sys.path.append(str(REPO / "test" / "helpers"))
import architectures
import decoding
import tiny
import toy
from simulated_gpu import simulated_gpu

# Sizes that fill no block of a kernel, heads that share keys, biases, and norms of heads.
KERNEL_MODELS = {
    "llama": {"num_key_value_heads": 6, "head_dim": 24, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 128},
}
KERNEL_SIZES = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6}
KERNEL_SIZES |= {"num_hidden_layers": 2, "vocab_size": 8, "initializer_range": 0.1}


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


def architecture_faults(device, share, path):
    """Writes what went wrong with each of that slice of transformers' architectures."""
    logging.getLogger("speechlm").setLevel(logging.WARNING)  # Experts may go without graphs.
    faults = {}
    for kind in list(architectures.KINDS)[share]:
        try:
            faults[kind] = _architecture_fault(device, kind)
        except Exception as error:
            traceback.print_exc()
            faults[kind] = repr(error)[:100]
    path.write_text(json.dumps(faults))


@torch.no_grad()
def _architecture_fault(device, kind):
    config = architectures.tiny_config(kind, **architectures.CHANGES.get(kind, {}))
    ours, theirs = architectures.build(config)
    prompts = [TokenSequence([ours.vocabulary.rows("text", x)], []) for x in architectures.texts()]
    write = partial(decoding.greedy_text, sequences=prompts, counts=[7, 3, 6], batch_size=2)
    tokens, losses = write(ours.eval()), architectures.their_losses(theirs)
    for precision, tolerance in ("fp32", 1e-4), ("auto", 0.02):
        model = architectures.build(config)[0].eval()
        with simulated_gpu() if device == "cpu" else nullcontext():
            set_precision(model, precision, torch.device("cuda"))
            found, own_losses = write(model), architectures.our_losses(model).cpu()
        if not (own_losses - losses).norm() < tolerance * losses.norm():
            return f"other losses in {precision}"
        if precision == "fp32" and found != tokens:
            return "other tokens than on a CPU"
    return None


@torch.inference_mode()
def kernel_gaps(device, path):
    """Writes, by precision, how far steps in Triton's kernels are from transformers' in fp32."""
    from speechlm.nn import llama_kernels

    llama_kernels.FEWEST_PROGRAMS = 12  # So that small batches take both ways.
    device, gaps = torch.device(device), {}
    # Triton's interpreter, which stands in on a CPU, has no bf16.
    for precision in ("fp32",) if device.type == "cpu" else ("fp32", "bf16"):
        for kind, own in KERNEL_MODELS.items():
            ours, theirs = architectures.build(
                transformers.AutoConfig.for_model(kind, **KERNEL_SIZES, **own)
            )
            if device.type == "cpu":
                fuse_llamas(ours)
            else:
                set_precision(ours, precision, device)
            for lengths in ([150], [1, 40], [33, 5, 150, 64, 2]):
                with mock.patch.object(llama_kernels, "attend", wraps=llama_kernels.attend) as used:
                    gap = _gap_in_steps(ours, theirs.model, lengths)
                if not (used.called and ours.backbone.model.fused._has_triton):
                    raise RuntimeError("the steps did without Triton's kernels")
                gaps.setdefault(precision, []).append(gap)
    path.write_text(json.dumps({precision: np.max(own) for precision, own in gaps.items()}))


def _gap_in_steps(ours, theirs, lengths, steps=2):
    whole = [torch.randn(length + steps, ours.width) for length in lengths]
    expected = torch.stack([theirs(inputs_embeds=x[None])[0][0, -steps:] for x in whole], 1)
    whole = [x.to(ours.device, ours.dtype) for x in whole]
    cache, replayed = KeyValueCache(ours.device, True), Replayed(ours.device)
    cache.reserve(len(lengths), max(lengths) + steps)
    positions = torch.cat(list(map(torch.arange, lengths)))
    ours.transform(torch.cat([x[:-steps] for x in whole]), positions, cache.add(lengths))

    def step(rows, places, visible):
        return ours.transform(rows, places, cache.extend(places, visible))

    found = []
    for number in range(-steps, 0):
        order, *plan = cache.plan_step()
        rows = torch.stack([whole[one][number] for one in order])
        found.append(replayed(step, rows, *plan)[: len(lengths)].float().cpu())
    return ((torch.stack(found) - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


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
            times = [now()]
            for _ in range(3):
                side(count)
                times.append(now())
            rates[f"{side.__name__}_{count}"] = count * tokens / np.median(np.diff(times)).item()
    read = sum(one.nbytes for name, one in backbone.named_parameters() if "embed" not in name)
    return rates | {"weight_bytes": read}
