"""The commands of docs/week.md, as they are written, on tiny corpora and with fewer steps."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest
import soundfile
import toy
import yaml
from markdown_it import MarkdownIt
from support import REPO

from speechlm.formats.datadir.tables import read_table

pytestmark = pytest.mark.usefixtures("warm")


def write_clips(folder, count, seed):
    folder.mkdir()
    for number, sentence in enumerate(toy.random_sentences(count, seed)):
        samples = toy.say(sentence.split(), "ann", take=100 * seed + number)
        soundfile.write(path := folder / f"{number}.wav", samples, toy.RATE)
        yield path, sentence


def test_the_week(tmp_path):
    for name, count, seed in ("calls", 20, 1), ("field", 40, 2):
        rows = (f"{path},{text}\n" for path, text in write_clips(tmp_path / name, count, seed))
        (tmp_path / f"{name}.csv").write_text("path,text\n" + "".join(rows))
    for path, text in write_clips(tmp_path / "meetings", 20, 3):
        path.with_suffix(".txt").write_text(text.upper())
    unlabelled = [path.stem for path, _ in write_clips(tmp_path / "new", 3, 4)]
    programs = os.path.dirname(sys.executable)
    environment = os.environ | {
        "SPEECHLM_BIN": programs,
        "PATH": f"{programs}:{os.environ['PATH']}",
    }

    def run(script):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", script], timeout=600, check=False, **options)
        assert done.returncode == 0, done.stderr

    run("speechlm init TEMPLATE week && mv week/* .")
    train = toy.CONFIG["train"] | {"valid_every": 20, "lr": 0.01}
    (tmp_path / "conf/default.yaml").write_text(yaml.safe_dump(toy.CONFIG | {"train": train}))
    page = re.sub(r"(max_steps\W+\d)000", r"\g<1>0", (REPO / "docs/week.md").read_text("utf-8"))
    for block in MarkdownIt().parse(page):
        if block.info == "yaml":
            (tmp_path / "conf/week.yaml").write_text(block.content)
        elif block.info == "bash":
            run(block.content)

    experiment = tmp_path / "exp/week"
    assert [line["step"] for line in toy.read_metrics(experiment, "train")] == [*range(1, 41)]
    assert "asr/valid/wer" in toy.read_metrics(experiment, "valid")[-1]
    scores = [
        result["wer"]
        for folder in (experiment, experiment / "decode_beam4", tmp_path / "eval/field")
        for result in json.loads((folder / "results.json").read_text()).values()
    ]
    with (tmp_path / "week.csv").open(encoding="utf-8-sig") as file:
        compared = [float(row["score"]) for row in csv.DictReader(file) if row["metric"] == "wer"]
    assert len(scores) == 5 and sorted(compared) == sorted(scores)
    assert len((tmp_path / "doubts.tsv").read_text().splitlines()) == 40
    assert (tmp_path / "audit/audit.html").is_file()
    assert list(read_table(tmp_path / "data/new/utt2confidence")) == unlabelled
