"""Seconds to decode 256 AN4 utterances greedily with a small trained Llama, against `generate`.

"peer" takes its batches in the order of the data; "peer_sorted", sorted by length as ours are.
"""

from functools import partial

import an4
import harness

INPUTS, BATCH_SIZE, MOST_TOKENS = 256, 64, 30
CONFIG = {
    "tokenizers": an4.ONE_STREAM,
    "train": {"max_steps": 400, "tokens_per_step": 1000, "lr": 2e-3, "tensorboard": False},
    "decode": {"batch_size": BATCH_SIZE, "text": {"max_frames": MOST_TOKENS}},
}


def ours(decoder, task, inputs):
    from speechlm.generate.request import Request

    watch, requests = harness.Stopwatch(), [Request(one, ["text"], [0]) for one in inputs]
    decoder.generate(task, requests, decoder.folder.config.decode)
    return watch.read() | {"tokens": [r.outputs[0][0].tokens[:, 0].tolist() for r in requests]}


def generating_llama(model):
    """`generate` feeds its outputs back, so the head must be over our ids."""
    import torch

    llama, vocabulary = an4.as_llama(model), model.vocabulary
    text, head = vocabulary.blocks["tokens:text"], torch.nn.Linear(model.width, vocabulary.size)
    with torch.no_grad():
        head.weight.zero_()[text] = llama.lm_head.weight
        head.bias.fill_(-torch.inf)[text[1:]] = 0  # The first is the unknown token.
    llama.lm_head, llama.config.vocab_size = head, vocabulary.size
    return llama.eval(), text


def peer(llama, text, prompts, order):
    watch, outputs = harness.Stopwatch(), {}
    for first in range(0, len(order), BATCH_SIZE):
        batch = order[first : first + BATCH_SIZE]
        ids, mask = an4.padded_ids([prompts[number] for number in batch], "left")
        options = {"eos_token_id": text[-1], "pad_token_id": text[-1], "use_cache": True}
        rows = llama.generate(ids, attention_mask=mask, max_new_tokens=MOST_TOKENS, **options)
        for number, row in zip(batch, rows[:, ids.shape[1] :].tolist(), strict=True):
            outputs[number] = [token - text.start for token in row if token != text[-1]]
    return watch.read() | {"tokens": [outputs[number] for number in sorted(outputs)]}


def compare(folder, rounds):
    from speechlm.models.opening import open_model
    from speechlm.sequence.builder import build_prompt
    from speechlm.stages.common.datasets import training_data

    harness.options.rounds = rounds
    decoder = open_model(f"{folder}/exp/default", "cpu")
    examples = training_data(harness.open_run(folder).workspace()).train[0].examples
    inputs = [examples.segments(n * len(examples) // INPUTS)[:1] for n in range(INPUTS)]
    prompts = [build_prompt(decoder.vocabulary, "asr", one, "text") for one in inputs]
    theirs = partial(peer, *generating_llama(decoder.model), prompts)
    sides = {
        "ours": partial(ours, decoder, examples.task, inputs),
        "peer": partial(theirs, list(range(INPUTS))),
        "sorted": partial(theirs, sorted(range(INPUTS), key=lambda n: prompts[n].length)),
    }
    own, *others = (side()["tokens"] for side in sides.values())
    harness.require(all(other == own for other in others), "the tokens differ.")
    ours_time, peer_time, sorted_time = map(harness.medians, harness.alternate(sides, 5).values())
    return harness.compare_times(ours_time, peer_time) | {
        "peer_sorted": sorted_time["seconds"],
        "ratio_sorted": sorted_time["seconds"] / ours_time["seconds"],
        "tokens": sum(map(len, own)),
    }


def measure():
    folder = an4.workdir("decode", CONFIG, trained=True)
    return harness.in_new_process(compare, folder, harness.options.rounds)
