"""The peak memory of the largest process, while ranks on a CPU start, train, save and export.

    tools/venv/bin/python benchmarks/rank_memory.py [--ranks 4] [--layers 16] [SETTING...]

The default is a Llama of 221M parameters under ZeRO-3; it needs 10 GB of memory and 10 GB of disk.
Steps are short, since the model's state is what is measured, and some run during a save. Then the
run is resumed from its first checkpoint, and exported. The data is synthetic. For Linux.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "helpers"))
import toy

MODEL = {"hidden_size": 1024, "heads": 16, "feed_forward_size": 3136}
TRAIN = {"zero_stage": 3, "max_steps": 4, "valid_every": 2, "tokens_per_step": 256, "lr": 1e-4}


EXPORT = """
import pathlib, sys, toy
toy.pipeline.execute(toy.make_run(pathlib.Path(sys.argv[1]), *sys.argv[2:]), 6)
"""


def peak_gb(log, *command):
    """The kernel's record of the largest resident set among the command's processes."""
    path = os.pathsep.join([str(Path(toy.__file__).parent), os.environ.get("PYTHONPATH", "")])
    with toy.Background(log, *command, PYTHONPATH=path) as job:
        _, status, usage = os.wait4(job.process.pid, 0)
    harness.require(status == 0, job.output)
    harness.say(f"{log.name}: {(peak := usage.ru_maxrss * 1024 / 1e9):.2f} GB")
    return round(peak, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("settings", nargs="*", help="such as train.zero_stage=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workdir, model = Path(folder), MODEL | {"layers": arguments.layers}
        for seed, (name, count) in enumerate([("train", 100), ("valid", 4), ("test", 1)]):
            toy.write_set(workdir / "data" / name, toy.random_sentences(count, seed))
        toy.write_config(workdir / "config.yaml", model=model, train=TRAIN)
        toy.tokenize(workdir)
        experiment, settings = workdir / "exp" / "toy", arguments.settings
        train = [*toy.torchrun(arguments.ranks), "-m", "speechlm.bin.train", *settings]
        train += ["--train-config", workdir / "config.yaml", "--output-dir", experiment]
        figures = {"peak_gb": peak_gb(workdir / "start", *train)}
        os.truncate(experiment / "checkpoints/step_4/state.json", 0)
        figures["resume_peak_gb"] = peak_gb(workdir / "resume", *train)
        log = (workdir / "resume").read_text()
        harness.require("resuming from" in log, log)
        export = sys.executable, "-c", EXPORT, workdir, *settings
        figures["export_peak_gb"] = peak_gb(workdir / "export", *export)
    parameters = int(re.search(r"([\d,]+) parameters", log)[1].replace(",", ""))
    print(json.dumps({"parameters": parameters} | figures))


if __name__ == "__main__":
    main()
