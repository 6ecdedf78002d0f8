"""The manual's Python examples run as they are written, on a stored model of the demo."""

import re
import shutil
import subprocess
import sys

import pytest
import toy
from markdown_it import MarkdownIt
from serving import serving
from support import REPO, speechlm

from speechlm import SpeechLM
from speechlm.stages.common import pipeline

pytestmark = pytest.mark.usefixtures("warm")

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md")), *sorted(REPO.glob("egs/*/*.md"))]
DEMO = "egs/demo"
BRIEF = (
    "train.max_steps=0",
    f"train.init_from={REPO / 'test/fixtures/formats_3/demo'}",
    # The stored model's, which the recipe's would contradict.
    "tokenizers.audio_output.channels=40",
    "tokenizers.audio_output.streams=3",
    "model.stream_pattern=delay",
)


def examples(page):
    """Each is padded to its place in the page, so that a traceback names the right line."""
    blocks = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return ["\n" * (b.map[0] + 1) + b.content for b in blocks if b.info == "python"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder like the checkout after `egs/demo/run.sh`, as far as the examples look."""
    root = tmp_path_factory.mktemp("checkout")
    work, experiment = root / DEMO, root / DEMO / "exp" / "default"
    prepare = [sys.executable, REPO / DEMO / "local" / "prepare.py", "", work / "data", work]
    sizes = ["--num_train=300", "--num_valid=3", "--num_test=3"]
    subprocess.run([*prepare, *sizes], check=True, timeout=120)
    config = shutil.copy(REPO / DEMO / "conf" / "default.yaml", work / "config.yaml")
    toy.tokenize(work, *BRIEF)
    trained = speechlm("train", "--train-config", config, "--output-dir", experiment, *BRIEF)
    assert trained.returncode == 0, trained.stderr
    assert speechlm("tokens", work / "dump/tokens/train").returncode == 0
    for stage in range(6, 10):
        pipeline.execute(toy.make_run(work, *BRIEF, experiment=experiment), stage)
    return root


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_python_examples_run(page, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {}
    with serving(SpeechLM.from_pretrained(f"{DEMO}/exp/default/model")) as address:
        for example in examples(page):
            exec(compile(example.replace("http://127.0.0.1:8000", address), page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
