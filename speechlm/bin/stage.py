"""What the functions of utils/stages.sh call. Not a public command.

launch RUN NUMBER RUNNER...   start a stage's command if it has work, and watch it
look_ahead RUN NUMBER         tell how many stages are up to date, from this one on
summary RUN                   print the lines with which a run ends
"""

import logging
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from speechlm.bin import cli
from speechlm.bin.plan import tell_shell
from speechlm.errors import UserError
from speechlm.signals import EXIT_STOPPED, STOP_SIGNALS, die_with_parent
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Launch, Run

logger = logging.getLogger("speechlm.stage")


def _launch(run: Run, number: int) -> int:
    name = pipeline.STAGES[number - 1]
    folder = run.experiment if number < pipeline.DECODE else run.results
    folder = run.workdir / "dump" if number < pipeline.TRAIN else folder
    log = folder / "log" / f"stage{number}_{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        file.write(f"{time.strftime('%H:%M:%S')} Stage {number}: {name}\n")
    cli.add_log_handler(logging.FileHandler(log, encoding="utf-8", errors="backslashreplace"))
    try:
        status = pipeline.execute(run, number)
    except KeyboardInterrupt:
        logger.info(f"Stage {number} ({name}) was stopped. The same command continues it.")
        return EXIT_STOPPED
    except (UserError, OSError) as error:
        logger.error(error)
        status = 2
    except Exception as error:
        logger.exception(error)
        status = 1
    if status:
        logger.info(f"Stage {number} ({name}) failed. Its log is {log}")
    return status


def main() -> int:
    die_with_parent()
    action, path, *words = sys.argv[1:]
    run = Run.load(Path(path))
    if action == "summary":
        sys.stdout.writelines(f"{line}\n" for line in pipeline.summary(run))
        return 0
    number = int(words[0])
    if action == "look_ahead":
        tell_shell(up_to_date_until=pipeline.up_to_date_until(run, number))
        return 0
    if number == pipeline.TRAIN < run.first_stage:  # Training starts only when it is asked for.
        pipeline.check_earlier(run, number + 1, start=number)
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.default_int_handler)
    return _launch(replace(run, launch=Launch.parse(words[1:])), number)


if __name__ == "__main__":
    cli.run(main)
