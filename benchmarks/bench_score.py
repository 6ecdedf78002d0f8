"""WER and every alignment of 100,000 synthetic utterances: each tool's own command, file to file.

"ours" and "peer" are seconds. "in_memory" is the same work through the Python interfaces, from
lists of sentences to alignments that are not printed.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
from score_scale import write_set

UTTERANCES = 100_000
JIWER = "jiwer==4.0.0"


def write_inputs(folder):
    write_set(folder, UTTERANCES)
    for side in ("ref", "hyp"):
        rows = [line.partition(" ") for line in sorted((folder / side).read_text().splitlines())]
        (folder / side).write_text("".join(f"{key} {text}\n" for key, _, text in rows))
        (folder / f"{side}.trn").write_text("".join(f"{text} ({key})\n" for key, _, text in rows))
        (folder / f"{side}.txt").write_text("".join(f"{text}\n" for _, _, text in rows))


def unpack_sctk(folder):
    """The system's package, with package lists of its own so that it needs no root."""
    lists = folder / "lists"
    (lists / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}"]
    for action in (["update"], ["download", "sctk"]):
        status = subprocess.run([*apt, *action], cwd=folder, check=False)
        harness.require(status.returncode == 0, "apt could not fetch sctk. Put sclite on PATH.")
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)
    shutil.rmtree(lists)


def sclite_command():
    if found := shutil.which("sclite") or shutil.which("sctk"):
        return [found] if found.endswith("sclite") else [found, "sclite"]
    harness.require(shutil.which("apt-get"), "sclite is not on PATH. Install NIST's SCTK.")
    return [harness.cached("sctk", unpack_sctk) / "usr/lib/sctk/bin/sclite"]


def run(command):
    with tempfile.TemporaryFile("w+") as output:
        watch = harness.Stopwatch()
        subprocess.run(command, stdout=output, check=True)
        times = watch.read()
        output.seek(0)
        return times | {"errors": errors_marked(output.read())}


def errors_marked(text):
    """The S, D and I under the alignments; the synthetic words have no capitals."""
    return sum(len(line.split()) for line in re.findall(r"^(?:Eval:)?( [ SDI]*)$", text, re.M))


def sentences(folder):
    return [Path(folder, f"{side}.txt").read_text().splitlines() for side in ("ref", "hyp")]


def ours_in_memory(folder):
    from speechlm.config import ScoreConfig
    from speechlm.scoring.metrics.error_rates import WordErrorRate
    from speechlm.scoring.text_pairs import TextPairs

    references, hypotheses = sentences(folder)
    ids = list(map(str, range(UTTERANCES)))
    watch = harness.Stopwatch()
    pairs = TextPairs.normalized(ids, references, hypotheses, "none")
    score = WordErrorRate(ScoreConfig(normalizer="none")).score_texts(lambda _: pairs)
    wer, alignments = WordErrorRate.value(score.rows), list(pairs.alignments("words"))
    return watch.read() | {"wer": wer, "alignments": len(alignments)}


def jiwer_in_memory(folder):
    import jiwer

    references, hypotheses = sentences(folder)
    watch = harness.Stopwatch()
    result = jiwer.process_words(references, hypotheses)
    return watch.read() | {"wer": 100 * result.wer, "alignments": len(result.alignments)}


def compare_in_memory(data, python):
    sides = {
        "ours": partial(harness.in_new_process, ours_in_memory, data),
        "peer": partial(harness.in_new_process, jiwer_in_memory, data, python=python),
    }
    ours, peer = map(harness.medians, harness.alternate(sides, 2).values())
    same = abs(ours["wer"] - peer["wer"]) < 1e-9 and ours["alignments"] == peer["alignments"]
    harness.require(same, f"the results differ: {ours} and {peer}")
    return harness.compare_times(ours, peer) | {"wer": ours["wer"]}


def measure():
    data = harness.cached("score", write_inputs, UTTERANCES)
    python = harness.peer_python(JIWER)
    sclite = sclite_command()
    sclite += ["-r", data / "ref.trn", "trn", "-h", data / "hyp.trn", "trn", "-i", "spu_id"]
    ours = [sys.executable, "-m", "speechlm.bin.main", "score", "--alignments"]
    jiwer = [python, "-m", "jiwer.cli", "--align"]
    commands = {
        "ours": [*ours, "--ref", data / "ref", "--hyp", data / "hyp"],
        "jiwer": [*jiwer, "-r", data / "ref.txt", "-h", data / "hyp.txt"],
        "sclite": [*sclite, "-f", "0", "-o", "sum", "pralign", "stdout"],
    }
    sides = {name: partial(run, command) for name, command in commands.items()}
    runs = {name: side() for name, side in sides.items()}
    errors = {name: one["errors"] for name, one in runs.items()}
    # sclite weighs a substitution as 4 and the others as 3, which now and then costs an edit.
    same = errors["ours"] == errors["jiwer"] <= errors["sclite"] < 1.001 * errors["ours"]
    harness.require(same, f"the alignments mark different numbers of errors: {errors}")
    faster = min(("jiwer", "sclite"), key=lambda name: runs[name]["seconds"])
    finalists = harness.alternate({name: sides[name] for name in ("ours", faster)}, 3)
    return harness.compare_times(*map(harness.medians, finalists.values())) | {
        "faster_peer": faster,
        "first_runs": runs,
        "in_memory": compare_in_memory(data, python),
    }
