"""Kill a training run with SIGKILL again and again, and check that nothing is lost.

    tools/venv/bin/python benchmarks/kill_soak.py [--kills 50] [--seed 0]

Each start draws its ranks, ZeRO stage and micro-batch size. A third of the kills are aimed at some
moment of a background save; the others come at random, some before training has begun. Half of them
strike one rank alone, and leave the others to go on. The data is synthetic.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "helpers"))
import toy


def newest_checkpoint(experiment):
    return max((int(path.name[5:]) for path in experiment.glob("checkpoints/step_*")), default=0)


def kill(job, generator):
    parent = psutil.Process(job.process.pid)
    ranks = parent.children() if "torch.distributed.run" in parent.cmdline() else []
    alone = ranks and generator.random() < 0.5
    for process in [generator.choice(ranks)] if alone else [*ranks, parent]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()


def start(workdir, name, ranks, *settings):
    launcher = toy.torchrun(ranks) if ranks > 1 else [sys.executable]
    command = [*launcher, "-m", "speechlm.bin.train", "--train-config", workdir / "config.yaml"]
    return toy.Background(workdir / "log", *command, "--output-dir", workdir / name, *settings)


def soak(workdir, kills, generator):
    experiment, during_a_save, saved = workdir / "killed", 0, 0
    for number in range(1, kills + 1):
        ranks, moment = generator.choice([1, 1, 2, 2, 3]), generator.random()
        settings = f"train.zero_stage={generator.randrange(4)}", "train.save_every=2"
        micro = f"train.micro_batch_tokens={generator.choice([30, 1000])}"
        with start(workdir, experiment.name, ranks, *settings, micro) as job:
            if moment < 0.1:
                time.sleep(generator.uniform(0, 5))
            else:
                job.wait_until(lambda saved=saved: newest_checkpoint(experiment) > saved)
                time.sleep(generator.uniform(0, 0.2))
            # No sleeping here: a save of this model takes a few milliseconds.
            while moment > 0.65 and not any(experiment.glob("checkpoints/.*.partial")):
                assert job.process.poll() is None, job.output
            time.sleep(generator.uniform(0, 0.01))
            assert job.process.poll() is None, job.output
            during_a_save += moment >= 0.1 and any(experiment.glob("checkpoints/.*.partial"))
            kill(job, generator)
        assert newest_checkpoint(experiment) >= saved, "a checkpoint was lost"
        assert moment < 0.1 or not saved or f"step_{saved}\n" in job.output, job.output
        saved = newest_checkpoint(experiment)
        print(f"kill {number}: {ranks} rank(s), saved up to step {saved}", file=sys.stderr)
    return during_a_save


def steps_for(kills):
    return 16 * kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder)
        for seed, (name, count) in enumerate([("train", 300), ("valid", 20), ("test", 1)]):
            toy.write_set(workdir / "data" / name, toy.random_sentences(count, seed))
        settings = {"max_steps": steps_for(arguments.kills), "lr": 3e-4}
        toy.write_config(workdir / "config.yaml", data={"mix": ["asr", "tts"]}, train=settings)
        toy.tokenize(workdir)
        during_a_save = soak(workdir, arguments.kills, random.Random(arguments.seed))
        for name in ("killed", "unbroken"):
            with start(workdir, name, 1) as job:
                assert job.wait(3600) == 0, job.output
        worst = 0
        for split in ("train", "valid"):
            runs = (toy.read_metrics(workdir / name, split) for name in ("killed", "unbroken"))
            for ours, theirs in zip(*runs, strict=True):
                assert ours["step"] == theirs["step"]
                worst = max(worst, abs(ours["loss"] / theirs["loss"] - 1))
    figures = {"kills": arguments.kills, "during_a_save": during_a_save}
    print(json.dumps(figures | {"largest_relative_difference": worst}))
    return int(worst > 1e-3)


if __name__ == "__main__":
    sys.exit(main())
