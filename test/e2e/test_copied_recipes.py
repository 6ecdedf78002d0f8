"""Every recipe as an earlier release's `speechlm init` copied it, after an upgrade in place."""

import json
import runpy
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from earlier_release import unpack_release
from sample_data import kaldi_dir, save_wav, table, tone, write_files
from support import REPO

from speechlm.config import load_config

pytestmark = pytest.mark.usefixtures("warm")

INIT = """
import sys
from speechlm.bin import init
for recipe in init.recipes_dir().iterdir():
    sys.argv[1:] = recipe.name, f"../recipes/{recipe.name}"
    init.main()
"""


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    root = tmp_path_factory.mktemp("copied")
    installed = unpack_release(root / "installed", "egs")
    subprocess.run([sys.executable, "-c", INIT], cwd=installed, check=True, timeout=60)
    assert str(installed) in (root / "recipes/demo/run.sh").read_text()
    shutil.rmtree(installed)
    installed.symlink_to(REPO)
    return root / "recipes"


def run(recipe, *options):
    command = [recipe / "run.sh", *options]
    result = subprocess.run(command, cwd=recipe, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr


# Each writes a corpus, and returns the number of its utterances.


def own_data(folder):
    kaldi_dir(folder, ids=[f"u{n:02}" for n in range(30)], speaker=lambda key: key[-1])
    return 30


def an4(folder):
    for part, count in ("train", 103), ("test", 2):
        lines = "".join(f"<s> YES </s> (an{n}-{part}-b)\n" for n in range(count))
        write_files(folder, {f"etc/an4_{part}.transcription": lines})
    return 105


def asterisk(folder):
    for code in "en", "es", "fr", "it", "ru":
        lines = "".join(f"{n}: {code} {n}\n" for n in range(60))
        write_files(folder / code, {f"core-sounds-{code}.txt": lines})
        write_files(folder / code, {f"{n}.wav": f"{code} {n}" for n in range(60)})
    return 300


def commonvoice(folder):
    for number, name in enumerate(["train", "dev", "test"]):
        save_wav(folder / "clips" / f"{name}.wav", tone(hertz=300 + 100 * number))
        rows = f'client_id\tpath\tsentence\n{name}\t{name}.wav\t"Say {name}\n'
        write_files(folder, {f"{name}.tsv": rows})
    return 3


def fsdd(folder):
    for digit in "07":
        for speaker in "ann", "bob":
            for take in 0, 5, 8:
                save_wav(folder / "recordings" / f"{digit}_{speaker}_{take}.wav", tone(0.3))
    return 12


def librispeech(folder):
    for speaker, name in enumerate(["train-clean-100", "dev-clean", "test-clean"]):
        text = f"{speaker}-7-0000 IT IS HERE\n"
        write_files(folder / name / str(speaker) / "7", {f"{speaker}-7.trans.txt": text})
    return 3


def ljspeech(folder):
    write_files(folder, {"metadata.csv": "".join(f"LJ{n}|{n}|Line {n}\n" for n in range(3))})
    write_files(folder, {f"wavs/LJ{n}.wav": "" for n in range(3)})
    return 3


CORPORA = {f.__name__: f for f in (an4, asterisk, commonvoice, fsdd, librispeech, ljspeech)}
CORPORA["TEMPLATE"] = own_data


def test_every_script_imports_and_every_config_loads(recipes, monkeypatch):
    assert {path.name for path in recipes.iterdir()} == {*CORPORA, "demo"}
    scripts, configs = list(recipes.glob("*/local/*.py")), list(recipes.glob("*/conf/*.yaml"))
    assert (len(scripts), len(configs)) == (9, 16)
    # The script that once made the demo's clips needs a synthesiser, which is not installed.
    monkeypatch.setitem(sys.modules, "piper", Mock())
    for script in scripts:
        monkeypatch.syspath_prepend(script.parent)
        runpy.run_path(str(script))
    for config in configs:
        assert load_config(config).tasks


@pytest.mark.parametrize("name", CORPORA)
def test_stage_1_reads_its_corpus(recipes, tmp_path, name):
    count = CORPORA[name](tmp_path / "corpus")
    run(recipes / name, "--corpus", tmp_path / "corpus", "--stop_stage", "1")
    tables = (recipes / name).glob("data/*/wav.scp")
    assert len({clip for path in tables for clip in table(path).values()}) == count


def test_the_demo_runs_through_all_stages(recipes):
    settings = "train.max_steps=2", "decode.audio.max_frames=10", "decode.text.max_frames=5"
    sizes = "--num_train 60 --num_valid 3 --num_test 3"
    run(recipes / "demo", "--nj=1", "--local_data_opts", sizes, *(f"--set={s}" for s in settings))
    results = json.loads((recipes / "demo/exp/default/results.json").read_text())
    assert [results[name]["utterances"] for name in ("asr/test", "tts/test")] == [3, 3]
    assert (recipes / "demo/exp/default/default.tar.gz").is_file()
