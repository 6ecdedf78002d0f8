"""A rank's start on 1,000,000 and on 10,000,000 synthetic examples of speech recognition.

There is no other tool here: "ours" is how many times longer the larger set takes to give its first
batch, and "peer" is the most that is allowed. The ids and indexes have their full size, and their
rows point at the tokens of a few hundred clips.
"""

import importlib
import json
from functools import partial

import harness
import memory
import numpy as np

from speechlm.formats.audio import write_wav
from speechlm.formats.datadir import write_data_dir
from speechlm.tokenizers.token_store.array_file import array_file

SMALL, LARGE = 1_000_000, 10_000_000
MOST_GROWTH = 12
CLIPS = 200
CONFIG = """
data: {mix: [asr], test_sets: []}
train: {tokens_per_step: 8000, micro_batch_tokens: 8000}
"""


def write_corpus(size, workdir):
    """Stages 2 to 4 on clips of noise, 2 to 16 s long; then each store's index is enlarged."""
    generator = np.random.default_rng(0)
    for name, count in ("train", CLIPS), ("valid", 5):
        tables = {"wav.scp": {}, "text": {}}
        for number, seconds in enumerate(generator.uniform(2, 16, count)):
            key = f"{name}{number}"
            path = tables["wav.scp"][key] = str(workdir / "audio" / f"{key}.wav")
            write_wav(workdir / path, generator.normal(0, 0.1, int(16000 * seconds)), 16000)
            words = generator.integers(500, size=int(3 * seconds))
            tables["text"][key] = " ".join(map(str, words))
        write_data_dir(workdir / "data" / name, tables)
    (workdir / "config.yaml").write_text(CONFIG)
    harness.run_stages(workdir, 2, 4)
    rows = generator.integers(CLIPS, size=size)
    for store in (workdir / "dump" / "tokens" / "train").iterdir():
        np.save(store / "index.npy", np.load(store / "index.npy")[rows])
        with array_file(store / "ids.npy", "S24") as append:
            for numbers in np.array_split(np.arange(size) + 10**15, 100):
                append(np.strings.add(b"example-", numbers.astype("S16")))
        header = json.loads((store / "tokens.json").read_text())
        (store / "tokens.json").write_text(json.dumps(header | {"utterances": size}))


def start(workdir, indexed, last_step=False):
    from rank import first_batch

    return first_batch(workdir, indexed=indexed, last_step=last_step)[0]


def start_as_trainer(workdir):
    """With all that a rank imports, and the index still to make."""
    importlib.import_module("speechlm.stages.s5_train.trainer")
    return start(workdir, indexed=False)


def measure():
    small, large = (
        harness.cached("scale", partial(write_corpus, size), size, CLIPS, CONFIG)
        for size in (SMALL, LARGE)
    )
    result, peak = memory.watch(partial(harness.in_new_process, start_as_trainer, large), 0.01)
    harness.require(result["examples"] == LARGE, f"the rank has {result['examples']} examples.")
    starts = {
        "1M_first_run": (small, False),
        "10M_first_run": (large, False),
        "1M": (small, True),
        "10M": (large, True),
        "10M_last_step": (large, True, True),
    }
    sides = {name: partial(harness.in_new_process, start, *how) for name, how in starts.items()}
    runs = {name: harness.medians(one) for name, one in harness.alternate(sides, 9).items()}

    def ratios(clock):
        times = {name: run[clock] for name, run in runs.items()}
        return times | {
            "growth": times["10M"] / times["1M"],
            "first_run_growth": times["10M_first_run"] / times["1M_first_run"],
            "last_step_over_first": times["10M_last_step"] / times["10M"],
        }

    seconds = ratios("seconds")
    growth = max(seconds["growth"], seconds["first_run_growth"])
    return {
        "ours": growth,
        "peer": MOST_GROWTH,
        "ratio": MOST_GROWTH / growth,
        "private_mb": peak,
        "of_which_imports_mb": result["imports_mb"],
        "seconds": seconds,
        "cpu_seconds": ratios("cpu_seconds"),
    }
