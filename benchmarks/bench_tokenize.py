"""Audio seconds a second, from FLAC files to stored features, in two jobs.

We run stage 4 with the default dMel tokenizer. Lhotse computes the same filterbank, with the faster
of its default storage and the one that it recommends. Both times include starting the two jobs.
"with_peer_started" is the stricter comparison in which only ours does: Lhotse's jobs are forks.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import harness
import numpy as np
import soundfile

from speechlm.formats.datadir import write_data_dir
from speechlm.formats.datadir.tables import read_table
from speechlm.stages import s4_tokenize
from speechlm.stages.common.run import Launch
from speechlm.tokenizers.token_store import TokenStore
from speechlm.tokenizers.types.dmel import DMelConfig

HOURS = 6
JOBS = 2
STORAGES = "LilcomChunkyWriter", "NumpyFilesWriter"
CONFIG = """
tasks: {audiolm: {targets: [{file: wav.scp, tokenizer: audio}]}}
data: {mix: [audiolm], valid_set: train, test_sets: []}
"""


def write_corpus(files, workdir):
    """The corpus's files, listed again and again until they last HOURS."""
    table, seconds = {}, 0.0
    while seconds < HOURS * 3600:
        table[f"u{len(table):06}"] = path = files[len(table) % len(files)]
        seconds += soundfile.info(path).duration
    write_data_dir(workdir / "data" / "train", {"wav.scp": table})
    (workdir / "config.yaml").write_text(CONFIG)
    harness.run_stages(workdir, 2, 3)


def ours(workdir):
    shutil.rmtree(Path(workdir, "dump", "tokens"), ignore_errors=True)
    os.environ["PATH"] += f"{os.pathsep}{harness.REPO / 'utils'}"
    run = harness.open_run(workdir, nj=JOBS)
    program = [sys.executable, "-m", "speechlm.bin.tokenize_data", str(run.save()), "--job", "JOB"]
    log = Path(workdir, "dump", "log", "tokenize.JOB.log")
    run = replace(run, launch=Launch(["run.py"], JOBS, log, program))
    watch = harness.Stopwatch()
    s4_tokenize.execute(run)
    times = watch.read()
    [folder] = Path(workdir, "dump", "tokens", "train").iterdir()
    store = TokenStore(folder)
    samples = [store.read(row).tolist() for row in sampled_rows(len(store.ids))]
    return times | {"frames": store.frames.tolist(), "samples": samples, "bytes": size_of(folder)}


def peer(workdir, storage, start_method="spawn"):
    """Spawning is what Lhotse does by itself; its own pool would hide the jobs' CPU time."""
    import lhotse
    import torch

    torch.set_num_threads(1)
    dmel = DMelConfig(type="dmel")
    settings = lhotse.FbankConfig(
        sampling_rate=dmel.sample_rate,
        frame_length=dmel.window_seconds,
        frame_shift=1 / dmel.frame_rate,
        num_filters=dmel.channels,
        window_type="hanning",
        round_to_power_of_two=False,
        remove_dc_offset=False,
        preemph_coeff=0,
        use_fft_mag=True,
        low_freq=0,
        high_freq=0,
    )
    table = read_table(Path(workdir, "data", "train", "wav.scp"))
    recordings = (lhotse.Recording.from_file(path, key) for key, path in table.items())
    cuts = lhotse.CutSet.from_cuts(recording.to_cut() for recording in recordings)
    with tempfile.TemporaryDirectory(dir=workdir) as folder:
        watch = harness.Stopwatch()
        with ProcessPoolExecutor(JOBS, multiprocessing.get_context(start_method)) as executor:
            cuts = cuts.compute_and_store_features(
                lhotse.Fbank(settings),
                folder,
                num_jobs=JOBS,
                storage_type=getattr(lhotse, storage),
                executor=executor,
                progress_bar=False,
            )
        cuts.to_file(Path(folder, "cuts.jsonl"))
        times = watch.read()
        done = sorted(cuts, key=lambda cut: cut.id)
        samples = [done[row].load_features().tolist() for row in sampled_rows(len(done))]
        frames = [cut.num_frames for cut in done]
        return times | {"frames": frames, "samples": samples, "bytes": size_of(Path(folder))}


def sampled_rows(count):
    return range(0, count, count // 10 + 1)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def agreement(ours, peer):
    """The lowest correlation of an utterance's levels with Lhotse's log-mel values."""
    harness.require(len(ours["frames"]) == len(peer["frames"]), "a side left utterances out.")
    gaps = np.subtract(ours["frames"], peer["frames"])
    harness.require(np.abs(gaps).max() <= 1, "the two sides have different numbers of frames.")
    correlations = []
    for levels, features in zip(ours["samples"], peer["samples"], strict=True):
        # Our filters sum to one and Lhotse's do not, which shifts each channel by a constant.
        sides = [np.array(side[: len(features) - 1]) for side in (levels, features)]
        correlations.append(np.corrcoef([(side - side.mean(0)).ravel() for side in sides])[0, 1])
    harness.require(min(correlations) > 0.97, f"the features differ: {correlations}")
    return float(min(correlations))


def measure():
    files = sorted(map(str, harness.find_corpus("librispeech").rglob("*.flac")))
    harness.require(files, "the corpus holds no FLAC file.")
    python = harness.peer_python(*harness.LHOTSE)
    workdir = harness.cached("tokenize", partial(write_corpus, files), files, HOURS, CONFIG)
    audio_seconds = sum(map(float, read_table(workdir / "dump" / "train" / "utt2dur").values()))
    sides = {"ours": partial(harness.in_new_process, ours, workdir)}
    for storage in STORAGES:
        sides[storage] = partial(harness.in_new_process, peer, workdir, storage, python=python)
    first = {name: side() for name, side in sides.items()}
    correlation = min(agreement(first["ours"], first[storage]) for storage in STORAGES)
    faster = min(STORAGES, key=lambda storage: first[storage]["seconds"])
    finalists = {"ours": sides["ours"], "peer": sides[faster]}
    finalists["started"] = partial(sides[faster], "fork")
    times = {name: harness.medians(runs) for name, runs in harness.alternate(finalists, 2).items()}

    def compare(peer):
        rates = {"ours": times["ours"], "peer": times[peer]}
        rates = {name: audio_seconds / run["seconds"] for name, run in rates.items()}
        return harness.compare_times(times["ours"], times[peer]) | rates

    return compare("peer") | {
        "with_peer_started": compare("started"),
        "faster_storage": faster,
        "audio_hours": audio_seconds / 3600,
        "correlation": correlation,
        "runs": times,
    }
