"""Python runs this as it starts. For a slow program, it never returns."""

import os
import sys

COMMANDS = "main plan train_tokenizers tokenize_data train export_model decode_data score_outputs"
SLOW = {f"speechlm.bin.{name}" for name in COMMANDS.split()}
SLOW |= {"speechlm", "worker.py", "training_programs.py"}


def stand_in(words):
    import pickle
    import signal
    import socket

    files = [number for number in range(4) if os.path.exists(f"/dev/fd/{number}")]  # plan uses 3.
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(os.environ["WARM_START_SOCKET"])
        socket.send_fds(server, [b"\0"], files)
        pickle.dump((words, os.getcwd(), dict(os.environ)), stream)
        stream.flush()
        fork = pickle.load(stream)
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
            signal.signal(number, lambda number, _: os.kill(fork, number))
        status = pickle.load(stream)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


words = sys.orig_argv[1:]
words = words[1:] if words[:1] == ["-u"] else words
if words and os.path.basename(words[words[0] == "-m"]) in SLOW:
    try:
        stand_in(words)
    except Exception as error:  # Python would go on, and run the program a second time.
        print(f"the warm start failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
