import gc
import os
import signal
import sys

import pytest
from support import REPO
from warm_start import warm_starts

# The models are tiny and the ranks many: idle threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With torch imported, a full collection takes a third of a second.
gc.set_threshold(*gc.get_threshold()[:2], 200)
# Under nohup or in the background, the processes of the tests would inherit these as ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each takes a minute or more. Left to the end, one would keep the other worker idle.
SLOWEST = (
    "run_sh",
    "gpu",
    "upgrade",
    "parallelism",
    "kills",
    "faults",
    "any_hardware",
    "families",
    "tasks",
    "runners",
)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()  # Everything is imported by now.


@pytest.fixture(scope="module", autouse=True)
def forget_plugins():
    """Test files share a process, in any order, and several load plug-ins of the same name."""
    from speechlm.registry import FAMILIES, METRICS, TOKENIZERS

    yield
    for known in (FAMILIES.registered, METRICS.registered, TOKENIZERS.registered):
        for name in [name for name, one in known.items() if one.plugin]:
            del known[name]
    for name in [name for name in sys.modules if name.startswith("_speechlm_plugin_")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def warm():
    """`warm_starts` for the rest of a file."""
    with warm_starts():
        yield


@pytest.fixture(scope="session")
def corpora():
    path = REPO.parent / "shared" / "corpora"
    if not path.is_dir():
        pytest.skip("the real corpora (../shared/corpora) are not beside this checkout")
    return path


@pytest.fixture(scope="session")
def toy_workdir(tmp_path_factory):
    """A tokenized work folder for three tasks. Tests must leave its dump/ as they found it."""
    import toy

    from speechlm.formats.datadir import write_data_dir

    workdir = tmp_path_factory.mktemp("toy")
    for seed, (name, count) in enumerate([("train", 30), ("valid", 7), ("test", 3), ("one", 1)]):
        toy.write_set(workdir / "data" / name, toy.random_sentences(count, seed))
    sentences = toy.random_sentences(1001, seed=9)
    write_data_dir(
        workdir / "data" / "many", {"text": {f"m{n}": text for n, text in enumerate(sentences)}}
    )
    mix = [
        {"task": "asr", "loss_weight": 3},
        {"task": "tts", "weight": 0.4},
        {"task": "textlm", "weight": 1.5},
    ]
    toy.write_config(
        workdir / "config.yaml",
        data={"mix": mix},
        train={"stream_weights": {"audio_output": [1, 0.5]}, "label_smoothing": 0.1},
    )
    toy.tokenize(workdir, "data.mix.2.valid_set=many")
    toy.tokenize(workdir, "data.valid_set=one")
    toy.tokenize(workdir)
    return workdir


@pytest.fixture(scope="session")
def toy_data(toy_workdir):
    import toy

    from speechlm.stages.common.datasets import training_data

    return training_data(toy.make_run(toy_workdir).workspace())


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    import tiny

    return tiny.save_all(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="session")
def plain_workdir(tmp_path_factory):
    """The toy corpus with no tokenizer or model chosen; ann speaks English and bob German."""
    import toy

    from speechlm.formats.datadir.tables import read_table, write_table

    workdir = tmp_path_factory.mktemp("plain")
    for folder in toy.write_plain_workdir(workdir):
        speakers = read_table(folder / "utt2spk").items()
        languages = {key: "en-US" if speaker == "ann" else "German" for key, speaker in speakers}
        write_table(folder / "utt2lang", languages)
    return workdir


@pytest.fixture(scope="session")
def family(plain_workdir, tiny_models):
    """Tokenizes `plain_workdir` for one of `tiny.settings`, and returns its overrides."""
    import tiny
    import toy

    def prepare(name, *more):
        overrides = [*tiny.settings(tiny_models)[name], *more]
        toy.tokenize(plain_workdir, *overrides)
        return overrides

    return prepare


@pytest.fixture(scope="session")
def untrained(plain_workdir, family):
    """The config, data and starting model for one of `tiny.settings`."""
    import toy

    from speechlm.stages.common.datasets import training_data
    from speechlm.train.start import starting_model

    def build(name, *more):
        run = toy.make_run(plain_workdir, *family(name, *more))
        data = training_data(run.workspace())
        return run.config, data, starting_model(run.config, data, {})

    return build


@pytest.fixture(scope="session")
def hub():
    """Returns the name of a published model, or skips the test if it cannot be had."""
    from huggingface_hub import snapshot_download

    def fetch(name, weights="model.safetensors"):
        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", weights])
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")
        return name

    return fetch


@pytest.fixture(scope="session")
def live_run(tmp_path_factory):
    """Its experiment holds a trained streaming model. Tests must leave its data/ as it is."""
    import live

    return live.train(tmp_path_factory.mktemp("live"))
