import numpy as np
import pytest
import soundfile

from speechlm.config import ScoreConfig
from speechlm.scoring.decoded_set import DecodedSet
from speechlm.scoring.experiment import score_experiment
from speechlm.scoring.report.summary import About

RATE = 8000


class Workdir:
    """Lays out the files that validation and decoding would leave, and scores them."""

    def __init__(self, root):
        self.dump, self.experiment = root / "dump dir", root / "exp é" / "tiny"
        self.sets = []

    def add(self, task, metrics, references, outputs, *, ids=None, set_name="test", **fields):
        """`references` and `outputs` map file names to tables; arrays become WAV files."""
        directory = self.experiment / "decode" / task / set_name
        for name, table in references.items():
            self._write(self.dump / set_name, name, table, relative=False)
        for name, table in outputs.items():
            self._write(directory, name, table, relative=True)
        target = next(iter(references))
        self._write(directory, "ids", dict.fromkeys(ids or references[target], ""), relative=True)
        rate = RATE if "wav.scp" in outputs else None
        self.sets.append(
            DecodedSet(
                task, set_name, metrics, directory, self.dump / set_name, target,
                fields.get("input_audio_file"), fields.get("input_text_file"), rate,
                fields.get("facts", {}), turns=fields.get("turns", {}),
            )
        )  # fmt: skip
        return directory

    @staticmethod
    def _write(directory, name, table, relative):
        directory.mkdir(parents=True, exist_ok=True)
        lines = []
        for number, (utt_id, value) in enumerate(table.items()):
            if isinstance(value, np.ndarray):
                path = directory / f"{name}-{number}.wav"
                soundfile.write(path, value, RATE)
                value = path.name if relative else path
            lines.append(f"{utt_id} {value}\n")
        (directory / name).write_text("".join(lines), encoding="utf-8")

    def score(self, about=None, **settings):
        return score_experiment(
            self.experiment,
            self.sets,
            ScoreConfig(**settings),
            data_dirs={one.set_name: one.references for one in self.sets},
            about=About(title="tiny", **about or {}),
        )


@pytest.fixture
def work(tmp_path):
    return Workdir(tmp_path / "first")


@pytest.fixture
def other_work(tmp_path):
    return Workdir(tmp_path / "second")


@pytest.fixture
def voice():
    """Makes a sound with a pitch and a changing spectrum, as speech has."""

    def make(seconds, seed, rate=RATE):
        random = np.random.default_rng(seed)
        time = np.arange(round(seconds * rate)) / rate
        pitch = random.uniform(110, 150)
        return 0.02 * sum(
            np.sin(2 * np.pi * pitch * harmonic * time + random.uniform(0, 6))
            * (1.1 + np.sin(2 * np.pi * random.uniform(2, 6) * time + random.uniform(0, 6)))
            for harmonic in range(1, 26)
        ) + 1e-3 * random.standard_normal(len(time))

    return make
