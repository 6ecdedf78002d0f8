"""Requests a second that `speechlm serve` answers for 16 clients ("ours") and for one ("peer").

The model is that of AN4's default recipe, which is trained on first use. Each client sends its
next test clip as soon as it has the last one's text.
"""

import http.client
import json
import queue
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import harness

CLIENTS, REPEATS = 16, 3
BOUNDARY = "speechlm-benchmark"


def train(corpus, folder):
    recipe = harness.REPO / "egs" / "an4" / "run.sh"
    command = [recipe, "--corpus", corpus, "--workdir", folder, "--stop_stage", "export"]
    subprocess.run(command, check=True)


def form(path):
    head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return head.encode() + path.read_bytes() + f"\r\n--{BOUNDARY}--\r\n".encode()


def load(address, bodies, clients):
    waiting, texts, latencies = queue.SimpleQueue(), {}, []
    for item in [*enumerate(bodies), *[None] * clients]:
        waiting.put(item)

    def client(_):
        connection = http.client.HTTPConnection(address)
        headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
        for number, body in iter(waiting.get, None):
            start = time.perf_counter()
            connection.request("POST", "/v1/audio/transcriptions", body, headers)
            texts[number] = json.load(connection.getresponse())["text"]
            latencies.append(1000 * (time.perf_counter() - start))
        connection.close()

    watch = harness.Stopwatch()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return {
        "rate": len(bodies) / watch.read()["seconds"],
        "median_ms": statistics.median(latencies),
        "p99_ms": statistics.quantiles(latencies, n=100)[-1],
        "texts": texts,
    }


def measure():
    corpus = harness.find_corpus("an4")
    folder = harness.cached("an4", partial(train, corpus), str(corpus))
    bodies = list(map(form, sorted(corpus.glob("wav/an4test_clstk/*/*")))) * REPEATS
    command = [sys.executable, "-m", "speechlm.bin.serve", folder / "exp/default", "--port", "0"]
    with subprocess.Popen([*command, "--no-api-key"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip().removeprefix("http://")
            load(address, bodies[: 4 * CLIENTS], CLIENTS)
            sides = {"many": CLIENTS, "one": 1}
            runs = harness.alternate(
                {k: partial(load, address, bodies, n) for k, n in sides.items()}, 3
            )
        finally:
            server.terminate()
    first, *others = (run["texts"] for side in runs.values() for run in side)
    harness.require(all(texts == first for texts in others), "the answers differ.")
    many, one = map(harness.medians, runs.values())
    rates = {"ours": many.pop("rate"), "peer": one.pop("rate")}
    return rates | {"ratio": rates["ours"] / rates["peer"], "many": many, "one": one}
