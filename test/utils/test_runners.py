"""The job runners, as real processes. Tests that take `runner` hold for both.

Slurm is used when SLURM_CONF names a cluster that answers, as under test/utils/start_slurm.sh;
a cluster that merely happens to be installed is never submitted to.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import REPO

LOCAL, SLURM = REPO / "utils" / "run.py", REPO / "utils" / "slurm.py"

# Says which signals it gets, takes a moment to save, and succeeds when it is requeued.
SAVER = """
import os, signal, sys, time
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit(print("resumed"))
heard = []
for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
print("ready", flush=True)
while not heard:
    time.sleep(0.02)
time.sleep(0.3 + int(os.environ.get("NODE_RANK", 0)))
print("saved on", *heard)
sys.exit(75)
"""


@pytest.fixture(scope="module")
def slurm():
    probe = ["sbatch", "--test-only", "--wrap", "true"]
    if not (
        "SLURM_CONF" in os.environ
        and shutil.which("sbatch")
        and subprocess.run(probe, capture_output=True, timeout=60).returncode == 0
    ):
        pytest.skip("no test Slurm answers; run the tests under test/utils/start_slurm.sh")
    return SLURM


@pytest.fixture(params=["local", "slurm"])
def runner(request):
    return LOCAL if request.param == "local" else request.getfixturevalue("slurm")


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "my JOB" / "JOB" / "100%j"


@pytest.fixture
def start():
    started = []

    def start(*args):
        command = [sys.executable, *map(str, args)]
        started.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        )
        return started[-1]

    def kill():
        for process in started:
            process.kill()

    timeout = threading.Timer(90, kill)
    timeout.start()
    yield start
    timeout.cancel()
    kill()
    for process in started:
        process.communicate()


def run(*args, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def wait_for_text(log, text):
    until(lambda: log.exists() and text in log.read_text())


def submitted_id(process):
    return process.stderr.readline().split()[-1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_job_is_filled_in_and_everything_else_arrives_untouched(runner, logs):
    untouched = ["/a/JOB/b", "/a/JOB", "x.JOB.d/y", "JOBS", "my JOB", "$HOME; * 'é\"", ""]
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    arguments = ["JOB", "--job=JOB", "/JOB/x.JOB.ark", *untouched]
    result = run(runner, "--mem", "0", "JOB=2:3", logs / "x.JOB.log", *echo, *arguments)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in logs.iterdir()) == ["x.2.log", "x.3.log"]
    for job in "23":
        received = json.loads((logs / f"x.{job}.log").read_text())
        assert received == [job, f"--job={job}", f"/JOB/x.{job}.ark", *untouched]


def test_a_failed_job_is_named_and_its_status_kept(runner, logs):
    script = 'echo "cause $0" >&2; [ "$0" != 2 ] || exit 2'
    result = run(runner, "JOB=1:3", logs / "x.JOB.log", "sh", "-c", script, "JOB")
    assert result.returncode == 2
    assert f"job 2 failed with status 2; its log is {logs / 'x.2.log'}" in result.stderr
    assert result.stderr.count("failed with") == 1
    assert (logs / "x.2.log").read_text() == "cause 2\n"


def test_max_jobs_run_is_obeyed(runner, logs):
    script = 'mkdir "$0" && sleep 0.2 && rmdir "$0"'
    job = ["JOB=1:2", logs / "x.JOB.log", "sh", "-c", script, logs / "busy"]
    assert run(runner, *job[:1], "--max_jobs_run", 1, *job[1:]).returncode == 0


def test_nodes_meet_at_the_master_address(runner, logs):
    program = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(1).decode())
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    print("sent", peer.send(os.environ["NODE_RANK"].encode()))
"""
    result = run(runner, "--num-nodes", 2, logs / "train.log", sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr
    assert (logs / "train.log").read_text() == "1\n"
    assert (logs / "train.node1.log").read_text() == "sent 1\n"


def test_one_failed_node_stops_the_others(runner, logs):
    script = '[ "$NODE_RANK" = 0 ] && exec sleep 300; sleep 0.3; exit 3'
    result = run(runner, "--num-nodes", 2, logs / "train.log", "sh", "-c", script)
    assert result.returncode == 3
    assert f"node 1 failed with status 3; its log is {logs / 'train.node1.log'}" in result.stderr


@pytest.mark.parametrize(
    ("runner", "name"),
    [("local", "SIGTERM"), ("local", "SIGINT"), ("local", "SIGUSR1"), ("slurm", "SIGINT")],
    indirect=["runner"],
)
def test_a_signal_reaches_every_node_and_all_may_save(runner, logs, start, name):
    process = start(runner, "--num-nodes", 2, logs / "t.log", sys.executable, "-c", SAVER)
    node_logs = [logs / "t.log", logs / "t.node1.log"]
    for log in node_logs:
        wait_for_text(log, "ready")
    os.killpg(process.pid, signal.Signals[name])  # To the whole group, as a terminal does.
    assert process.wait(30) == 75
    allowed = [f"ready\nsaved on {name}\n"]
    if runner == SLURM:  # Without cgroups, Slurm itself signals every process as well.
        allowed.append(f"ready\nsaved on {name} {name}\n")
    assert all(log.read_text() in allowed for log in node_logs)


def test_a_closed_terminal_lets_the_job_save(runner, logs, start):
    process = start(runner, logs / "t.log", sys.executable, "-c", SAVER)
    wait_for_text(logs / "t.log", "ready")
    process.stderr.close()
    process.stderr = None
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(30) == 75
    assert "saved on SIGTERM" in (logs / "t.log").read_text()


def test_under_nohup_a_closed_terminal_stops_nothing(logs):
    script = "kill -HUP $PPID $$; sleep 0.3; echo done"
    command = ["nohup", sys.executable, LOCAL, logs / "t.log", "sh", "-c", script]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    assert (logs / "t.log").read_text() == "done\n"


@pytest.mark.parametrize(("visible", "shares"), [(None, ["0,1", "2,3"]), ("7,5,2", ["7,5", "2"])])
def test_local_nodes_have_gpus_of_their_own(logs, visible, shares):
    env = {"PATH": os.environ["PATH"]} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    job = [logs / "t.log", "printenv", "CUDA_VISIBLE_DEVICES"]
    run(LOCAL, "--gpu", 2, "--num-nodes", 2, *job, env=env, check=True)
    assert [(logs / name).read_text().strip() for name in ("t.log", "t.node1.log")] == shares


def test_no_job_starts_after_a_signal(runner, logs, start):
    script = 'trap "exit 0" TERM; echo ready; while :; do sleep 0.05; done'
    process = start(runner, "--max-jobs-run", 1, "JOB=1:3", logs / "JOB.log", "sh", "-c", script)
    wait_for_text(logs / "1.log", "ready")
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert sum("ready" in log.read_text() for log in logs.glob("*.log")) == 1


def test_jobs_and_their_children_die_with_the_runner(runner, logs, start):
    process = start(runner, logs / "x.log", "sh", "-c", "sleep 300 & echo $$ $! ready; wait")
    wait_for_text(logs / "x.log", "ready")
    pids = [int(word) for word in (logs / "x.log").read_text().split()[:2]]
    assert not any(map(is_gone, pids))
    process.kill()
    until(lambda: all(map(is_gone, pids)))


def test_no_more_jobs_run_at_once_than_there_are_cores(logs):
    script = 'touch "$1/$0.on"; sleep 0.2; ls "$1" | grep -c "on$"; rm "$1/$0.on"'
    cores = len(psutil.Process().cpu_affinity())
    run(LOCAL, f"JOB=1:{cores + 2}", logs / "JOB.log", "sh", "-c", script, "JOB", logs, check=True)
    assert max(int(log.read_text()) for log in logs.glob("*.log")) <= cores


def test_a_missing_program_is_explained_in_the_log(logs):
    assert run(LOCAL, logs / "x.log", "no-such-program").returncode == 127
    assert "cannot run no-such-program" in (logs / "x.log").read_text()


@pytest.mark.parametrize("script", [LOCAL, SLURM], ids=["local", "slurm"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.log", "give a log file and a program"),
        ("--gpu", "--gpu needs a value"),
        ("--gpu two x.log true", "--gpu is 'two'"),
        ("--gpus 1 x.log true", "--gpus"),
        ("JOB=0:2 x.JOB.log true", "not a range"),
        ("JOB=3:2 x.JOB.log true", "not a range"),
        ("JOB=1:2 x.log true", "all jobs would write to x.log"),
        ("--num-nodes 2 JOB=1:2 x.JOB.log true", "cannot span nodes"),
        (". true", "is a folder"),
    ],
)
def test_mistakes_exit_with_2(script, arguments, message, tmp_path):
    result = run(script, *arguments.split(), cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("backend", "program"), [("", LOCAL), ("slurm", SLURM), ("sge", None)])
def test_cmd_sh_names_a_runner(backend, program):
    script = '. "$0" || exit; printf "%s\\n" "$train_cmd" "$cuda_cmd" "$decode_cmd"'
    result = subprocess.run(
        ["bash", "-uc", script, REPO / "egs" / "TEMPLATE" / "cmd.sh"],
        env={**os.environ, "cmd_backend": backend},
        capture_output=True,
        text=True,
        timeout=10,
    )
    if program is None:
        assert result.returncode == 2 and "local or slurm" in result.stderr
    else:
        assert [shlex.split(line)[0] for line in result.stdout.splitlines()] == [program.name] * 3
        assert os.access(program, os.X_OK)


def refuse_with_arguments(tmp_path, conf, *options):
    """Run slurm.py with a stand-in sbatch, whose refusal quotes its arguments."""
    (tmp_path / "sbatch").write_text('#!/bin/sh\nprintf "<%s>" "$@" >&2; exit 1\n')
    (tmp_path / "sbatch").chmod(0o755)
    if conf is not None:
        (tmp_path / "slurm.conf").write_bytes(conf.encode())
        options = ("--config", "slurm.conf", *options)
    result = run(SLURM, *options, "x.log", "true", cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert result.returncode == 2 and "Traceback" not in result.stderr
    return result.stderr


def test_slurm_conf_maps_options(tmp_path):
    conf = (
        "\ufeffcommand sbatch --comment 'a b'  # site rules\r\n\r\ndefault gpu=0\r\n"
        "option gpu=0 -p cpu\r\noption gpu=* -p gpu --gres=gpu:$0\r\noption qos=* --qos $0\r\n"
    )
    assert "<--comment><a b><-p><cpu><--parsable>" in refuse_with_arguments(tmp_path, conf)
    said = refuse_with_arguments(tmp_path, conf, "--gpu", 8, "--qos", "low", "--num-nodes", 4)
    assert "<-p><gpu><--gres=gpu:8><--qos><low>" in said and "<--nodes=4>" in said


def test_num_threads_beats_the_cores_that_come_with_gpus(tmp_path):
    said = refuse_with_arguments(tmp_path, None, "--num-threads", 32, "--gpu", 8)
    assert "<--gres=gpu:8><--cpus-per-task=8><--cpus-per-task=32>" in said


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ("command sbatch\noptoin gpu=0\n", "slurm.conf:2: cannot understand"),
        ("command sbatch 'a\n", "slurm.conf:1: No closing quotation"),
        ("default gpu=0\n", "names no command"),
        ("command no-sbatch\n", "no-sbatch is not on PATH"),
    ],
)
def test_a_bad_slurm_conf_is_explained(tmp_path, conf, message):
    assert message in refuse_with_arguments(tmp_path, conf)


def test_a_job_on_another_cluster_is_watched_there(tmp_path):
    """Several clusters need an accounting database, so scripts stand in for the commands."""
    scripts = {
        "sbatch": 'echo "77;far"',
        "squeue": 'echo "$*" >> asked; echo "CLUSTER: far"; [ -e seen ] || echo RUNNING; : > seen',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    result = run(SLURM, "x.log", "true", cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert "submitted job 77" in result.stderr
    asked = (tmp_path / "asked").read_text().splitlines()
    assert len(asked) == 2 and all("--clusters=far" in line for line in asked)


def test_a_job_inherits_nothing_of_the_job_that_submits_it(slurm, logs):
    outer = {"SLURM_MEM_PER_NODE": "1", "SLURM_MEM_PER_CPU": "1", "SLURM_CPUS_PER_TASK": "64"}
    outer |= {"SLURM_RESTART_COUNT": "3", "SLURM_NTASKS": "4", "MINE": "kept"}
    job = [logs / "t.log", "sh", "-c", 'echo "$MINE$SLURM_RESTART_COUNT"']
    result = run(slurm, *job, env=os.environ | outer)
    assert result.returncode == 0, result.stderr
    assert (logs / "t.log").read_text() == "kept\n"


def test_slurm_requeues_only_the_array_job_that_asks(slurm, logs):
    script = 'echo ran; [ "$0" = 1 ] && exec sleep 1; [ -n "$SLURM_RESTART_COUNT" ] || exit 75'
    result = run(slurm, "JOB=1:2", logs / "JOB.log", "sh", "-c", script, "JOB")
    assert result.returncode == 0, result.stderr
    assert [(logs / f"{job}.log").read_text() for job in (1, 2)] == ["ran\n", "ran\nran\n"]


def test_a_preempted_job_saves_and_resumes(slurm, logs, start):
    job = ["--num-nodes", 2, logs / "t.log", sys.executable, "-c", SAVER]
    process = start(slurm, "--num-threads", 8, *job)
    node_logs = [logs / "t.log", logs / "t.node1.log"]
    for log in node_logs:
        wait_for_text(log, "ready")
    subprocess.run(["srun", "--partition=urgent", "true"], timeout=30, check=True)
    assert process.wait(40) == 0
    for log in node_logs:
        assert "saved on SIGTERM" in log.read_text() and log.read_text().endswith("resumed\n")


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, logs, start):
    process = start(slurm, logs / "t.log", sys.executable, "-c", SAVER)
    wait_for_text(logs / "t.log", "ready")
    subprocess.run(["scancel", submitted_id(process)], timeout=30, check=True)
    assert process.wait(30) == 75
    assert "resumed" not in (logs / "t.log").read_text()


def test_a_job_that_cannot_start_says_why_and_leaves_the_queue_on_a_signal(slurm, logs, start):
    process = start(slurm, "--num-nodes", 3, logs / "t.log", "true")
    job_id = submitted_id(process)
    assert "is waiting in the queue (Partition" in process.stderr.readline()
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert subprocess.check_output(["squeue", "-h", "-j", job_id], timeout=30) == b""
