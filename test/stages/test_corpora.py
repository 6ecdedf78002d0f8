"""Several corpora in one run, and one normaliser for all their text."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest
import soundfile
import toy

from speechlm.config import load_config
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.datasets import training_data
from speechlm.stages.common.record import begun_config
from speechlm.stages.s1_prepare.sources import fetch_remote, sources_of
from speechlm.tokenizers.folder import load_tokenizer

SMALL = ["RED, BLUE.", "GREEN!", "WHITE RED", "BLUE"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two corpora with the same ids and speakers. One of small's test clips is in large's train."""
    root = tmp_path_factory.mktemp("corpora")
    toy.make_recipe(root / "recipe", large := root / "large")
    for name, count in ("fit", 10), ("valid", 2), ("test", 3):
        toy.write_set(folder := root / "small" / name, ["blue green red white red blue"] * count)
        write_table(folder / "text", {f"u{n:04d}": SMALL[n % 4] for n in range(count)})
    (root / "small/fit").rename(root / "small/train")
    clips, table = read_table(large / "train/wav.scp"), root / "small/test/wav.scp"
    soundfile.write(clips["u0007"], toy.say(["red", "red"], "ann", take=77), toy.RATE)
    write_table(table, read_table(table) | {"u0001": shutil.copy(clips["u0007"], root / "a.wav")})
    corpora = {"large": {"path": "../large"}, "small": {"path": str(root / "small")}}
    toy.write_config(root / "work/config.yaml", data={"corpora": corpora, "normalizer": "basic"})
    return root


def run_of(root, *overrides, **options):
    run = toy.make_run(root / "work", *overrides)
    return replace(run, recipe=root / "recipe", **options)


def prepared(root, *overrides):
    run = run_of(root, *overrides)
    for stage in 1, 2, 3, 4:
        pipeline.execute(run, stage)
    return run.workspace()


def test_corpora_keep_their_ids_speakers_and_test_clips_apart(root):
    workspace = prepared(root)
    assert [use.name for use in workspace.test] == ["asr/large_test", "asr/small_test"]
    for name in "large", "small":
        theirs = read_table(root / name / "train/utt2spk").items()
        ours = read_table(workspace.dump / f"{name}_train/utt2spk")
        assert ours == {f"{name}-{key}": f"{name}-{speaker}" for key, speaker in theirs}
    (leak,) = read_rejections(workspace.dump / "large_train/rejected.tsv")
    assert leak.id == "large-u0007" and "small_test/small-u0001" in leak.reason
    examples = training_data(workspace).train[0].examples
    assert len(examples) == 39 and leak.id not in map(examples.id, range(39))


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ([], 10 / 49),
        (["data.temperature=2"], 10**0.5 / (10**0.5 + 39**0.5)),
        (["data.corpora.small.share=0.7"], 0.7),
        (["data.corpora={small: {share: 0.1}, large: {share: 0.9}}"], 0.1),
        (["data.corpora.small.share=0.5", "data.share_of=positions"], 0.5),
        (["data.corpora.small.share=0"], 0),
    ],
)
def test_the_loader_yields_the_shares(root, settings, share):
    data = training_data(prepared(root, *settings))
    assert len(data.valid) == 2
    loader = ShardedIterFactory(
        data.train, data.vocabulary, tokens_per_step=300, micro_batch_tokens=300
    )
    counts = Counter()
    for step in (step for epoch in range(8) for step in loader.build_iter(epoch)):
        for batch in step.micro_batches:
            for key, length in zip(batch.ids, batch.packed.lengths, strict=True):
                counts[key[:5]] += length if "data.share_of=positions" in settings else 1
    assert counts["small"] / counts.total() == pytest.approx(share, abs=0.02)


def test_one_corpus_is_made_again_alone_and_a_removed_one_is_a_change(root):
    workspace = prepared(root)
    run, stamp = run_of(root), workspace.data / ".prepared.large.json"
    experiment.begin(workspace, run.experiment)
    (run.experiment / "checkpoints/step_1").mkdir(parents=True)
    before = stamp.stat().st_mtime_ns
    pipeline.execute(run_of(root, "data.corpora.small.language=de"), 1)
    assert set(read_table(workspace.data / "small_test/utt2lang").values()) == {"de"}
    assert stamp.stat().st_mtime_ns == before and pipeline.module(1).problem(run)

    alone = {"corpora": {"large": {"path": "../large"}}, "normalizer": "basic"}
    path = toy.write_config(root / "work/alone.yaml", data=alone)
    config = load_config(path, begun=lambda: begun_config(run.experiment))
    shutil.rmtree(run.experiment)
    assert list(config.data.corpora) == ["large"]


@pytest.mark.parametrize("kind", ["word", "char", "gpt2"])
def test_every_tokenizer_learns_and_reads_the_normalised_text(root, tiny_models, kind):
    own = f"{{type: pretrained, model: '{tiny_models}/gpt2'}}"
    settings = f"tokenizers.text={own if kind == 'gpt2' else {'model_type': kind}}"
    workspace = prepared(root, settings)
    tokenizer = load_tokenizer(workspace.tokenizer_dir("text"))
    stored = training_data(workspace).train[1].examples.segments(0)[-1].tokens
    assert tokenizer.decode(stored) == "red blue"
    assert tokenizer.encode("Red; BLUE").tolist() == stored.tolist()
    assert read_table(workspace.dump / "small_test/text")["small-u0000"] == SMALL[0]


def test_without_a_normaliser_a_word_has_two_tokens_and_the_folders_their_old_names(root):
    folder = prepared(root, "data.normalizer=null").tokenizer_dir("text")
    assert folder == prepared(root, "data.normalizer=none").tokenizer_dir("text")
    tokenizer = load_tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("red RED")) == "red RED"
    assert "normalizer" not in (folder / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("normalizer", "task", "scored"),
    [
        ("lower", "asr", None),
        ("lower", "st", "lower"),
        ("basic", "st", "basic"),
    ],
)
def test_scoring_hides_what_training_hid(root, normalizer, task, scored):
    config = run_of(root, f"data.normalizer={normalizer}", f"data.mix=[{task}]").config
    assert config.score.normalizer == scored
    stronger = run_of(root, f"data.normalizer={normalizer}", "score.normalizer=whisper_english")
    assert stronger.config.score.normalizer == "whisper_english"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("score.normalizer=lower", "would be faulted"),
        ("data.corpora={small: {share: 0.7}, large: {share: 0.7}}", "add up to 1.4"),
        ("data.corpora.small.share=1", "leaves nothing"),
        ("data.corpora.small_x.path=a", "could be taken for a set of small"),
        ("data.corpora.small.recipe=an5", "Did you mean 'an4'"),
        ("data.corpora.small.path=gone", r"does not exist. Check data.corpora.small.path"),
        ("data.corpora.small.test_sets=[eval]", "'small_eval'.*data.corpora.small"),
    ],
)
def test_wrong_settings_are_refused(root, setting, message):
    with pytest.raises(UserError, match=message):
        pipeline.execute(run_of(root, setting), 1)


def test_a_corpus_at_a_url_is_copied_and_followed(root):
    shutil.copytree(root / "small", root / "far")
    for word in "one", "three":
        write_table(root / "far/train/text", {"u0000": word})
        fetch_remote(run := run_of(root, f"data.corpora.far.path=file://{root}/far"))
        pipeline.execute(run, 1)
        assert read_table(root / "work/data/far_train/text") == {"far-u0000": word}


def test_another_recipes_corpus_is_its_variable_of_db_sh(root, monkeypatch):
    variables = {"AN4": str(root / "small"), "FSDD": f"file://{root}/small", "DEMO": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    fetch_remote(run := run_of(root, *(f"data.corpora.{v}.recipe={v.lower()}" for v in variables)))
    found = {source.name: source.existing_corpus() for source in sources_of(run)}
    assert (found["AN4"], found["DEMO"]) == (root / "small", None)
    assert read_table(found["FSDD"] / "test/text") == read_table(root / "small/test/text")


def test_the_corpus_option_goes_to_a_corpus_without_a_path_or_is_refused(root):
    with pytest.raises(UserError, match="would not be read"):
        pipeline.execute(run_of(root, corpus=root / "other"), 1)
    pipeline.execute(run_of(root, "data.corpora.more={}", corpus=root / "small"), 1)
    assert read_table(root / "work/data/more_train/text")["more-u0000"] == SMALL[0]
