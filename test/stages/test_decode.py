"""Stage 7 on untrained models, with its jobs in this process."""

import json
import shutil

import pytest
import tiny
import toy

from speechlm import SpeechLM, UserError
from speechlm.formats.audio import loading
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.generate.settings import check_settings
from speechlm.stages import s7_decode as decode
from speechlm.stages.common import pipeline
from speechlm.storage import read_json, write_json
from speechlm.tokenizers.token_store import TokenStore

SPEECH = f"tokenizers.audio_output={toy.CONFIG['tokenizers']['audio_output']}"


class Experiment:
    def __init__(self, workdir, *overrides):
        self.workdir, self.overrides = workdir, overrides
        self.folder = workdir / "exp" / "toy"
        self.asr, self.tts = (self.folder / "decode" / task / "test" for task in ("asr", "tts"))

    def run(self, *more):
        return toy.make_run(self.workdir, *self.overrides, *more)

    def execute(self, stages, *more):
        for stage in stages:
            pipeline.execute(self.run(*more), stage)

    def decode(self, *more):
        self.execute([7], *more)

    def files(self):
        paths = (self.folder / "decode").rglob("*")
        return {p: p.read_bytes() for p in paths if p.is_file() and p.name != "stamp.json"}


@pytest.fixture(scope="module", autouse=True)
def small_shards_of_an_untrained_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "model_digest", lambda _: "untrained")
        patch.setattr(decode, "SHARD_UTTERANCES", 2)
        patch.setattr(loading, "RETRY_AFTER_SECONDS", [0])
        yield


def make_experiment(folder, *overrides):
    for seed, name in enumerate(["train", "valid", "test"]):
        toy.write_set(folder / "data" / name, toy.random_sentences(4, seed))
    (folder / "config.yaml").write_text("decode: {text: {max_frames: 3}, audio: {max_frames: 2}}")
    experiment = Experiment(folder, *overrides)
    experiment.execute([2, 3, 4])
    toy.export_untrained(experiment.run())
    experiment.decode()
    return experiment


@pytest.fixture(scope="module")
def pristine(tmp_path_factory, tiny_models):
    folder = tmp_path_factory.mktemp("decode") / "work"
    settings = *tiny.settings(tiny_models)["llama"], SPEECH, "data.mix=[asr, tts]"
    experiment = make_experiment(folder, *settings)
    shutil.copytree(folder, folder.with_name("copy"))
    return experiment


@pytest.fixture
def experiment(pristine):
    shutil.rmtree(pristine.workdir)
    shutil.copytree(pristine.workdir.with_name("copy"), pristine.workdir)
    return pristine


def truncate(path, lost):
    path.write_bytes(path.read_bytes()[:-lost])


def test_damaged_or_missing_output_is_noticed_and_made_again(experiment):
    asr, tts, before = experiment.asr, experiment.tts, experiment.files()
    last_line = len((asr / "text").read_text().splitlines(keepends=True)[-1].encode())
    for damage in (
        lambda: truncate(asr / "text", 2),
        lambda: truncate(asr / "text", last_line),
        (asr / "listed.tsv").unlink,
        lambda: truncate(asr / "stamp.json", 9),
        lambda: truncate(tts / "wav" / "u0001.wav", 10),
    ):
        assert decode.problem(experiment.run()) is None
        damage()
        assert decode.problem(experiment.run())
        experiment.decode()
        assert experiment.files() == before


def test_a_damaged_shard_is_decoded_again_and_a_whole_one_is_kept(experiment, monkeypatch):
    before = experiment.files()
    shutil.rmtree(experiment.folder / "decode")
    with monkeypatch.context() as patch:
        patch.setattr(decode, "_join", lambda _: None)
        experiment.decode()
    truncate(experiment.asr / "shards" / "0.json", 30)
    truncate(experiment.tts / "wav" / "u0003.wav", 10)
    kept = (experiment.tts / "wav" / "u0000.wav").stat().st_mtime_ns
    experiment.decode()
    assert experiment.files() == before
    assert (experiment.tts / "wav" / "u0000.wav").stat().st_mtime_ns == kept


def test_a_users_edits_and_files_are_never_lost(experiment):
    asr, tts = experiment.asr, experiment.tts
    mended = read_table(asr / "text") | {"u0003": "mended"}
    write_table(asr / "text", mended)
    for path in (own := [asr / "notes.txt", tts / "wav" / "mine.wav"]):
        path.write_text("mine")
    experiment.decode()
    assert read_table(asr / "text") == mended
    run = experiment.run()
    assert [one.is_edited() for one in decode.decodings(run, run.workspace())] == [True, False]

    experiment.decode("decode.text.max_frames=2", "decode.max_utterances=1")
    assert read_table(asr / "text.backup1") == mended != read_table(asr / "text")
    assert [path.read_text() for path in own] == ["mine", "mine"]
    assert len(list(tts.glob("wav/*"))) == 2


def test_what_stage_2_could_read_stops_the_run_and_is_never_listed(experiment):
    before = experiment.files()
    clip = experiment.workdir / "data" / "audio" / "test" / "u0002 wav.wav"
    archive = next(experiment.workdir.glob("dump/tokens/test/wav.scp-*/shards/0/tokens.bin"))
    for path in (clip, archive):
        shutil.rmtree(experiment.folder / "decode")
        away = path.rename(path.with_name("away"))
        with pytest.raises(UserError, match=path.name):
            experiment.decode()
        away.rename(path)
        experiment.decode()
        assert experiment.files() == before


def test_the_key_covers_the_export_and_the_settings_that_matter(experiment):
    assert decode.problem(experiment.run("decode={seed: 5, batch_size: 3}")) is None
    assert "asr" in decode.problem(experiment.run("decode.text.beam_size=2"))
    experiment.decode("decode.tasks.tts={temperature: 0.5, max_frames: 2}")
    assert read_json(experiment.tts / "stamp.json")["settings"] == {
        "decode.tasks.tts.temperature": 0.5,
        "decode.tasks.tts.beam_size": 1,
        "decode.tasks.tts.max_frames": 2,
        "decode.seed": 0,
    }
    for name, key in (
        ("config.json", "length_ratios"),
        ("tokenizers/audio/tokenizer.json", "config"),
    ):
        header = read_json(path := experiment.folder / "model" / name)
        write_json(path, header | {key: {}})
        assert "asr" in decode.problem(experiment.run())
        write_json(path, header)
        assert "tts" in decode.problem(experiment.run())


def test_perplexity_counts_every_token_of_an_item_beyond_the_context(tmp_path, tiny_models):
    settings = *tiny.settings(tiny_models)["llama"], "data.mix=[textlm]", "model.max_length=12"
    experiment = make_experiment(tmp_path, *settings)
    texts = read_table(tmp_path / "data/test/text") | {"u0001": "red blue " * 17}
    write_table(tmp_path / "data/test/text", texts)
    experiment.execute([2, 3, 4, 7])
    lines = read_table(experiment.folder / "decode/textlm/test/likelihood")
    counts = {key: int(line.split()[1]) for key, line in lines.items()}
    assert counts == {key: len(text.split()) + 1 for key, text in texts.items()}


def test_a_voice_that_training_never_saw_speaks_and_is_listed(experiment):
    test = experiment.workdir / "data/test"
    write_table(test / "utt2spk", read_table(test / "utt2spk") | {"u0001": "eve"})
    (test / "spk2utt").unlink()
    experiment.execute([2, 3, 4, 7])
    reasons = {row.id: row.reason for row in read_rejections(experiment.tts / "listed.tsv")}
    assert "never saw its value in utt2spk" in reasons["u0001"]
    assert "u0001" in read_table(experiment.tts / "wav.scp")


def test_a_corpus_without_speakers_has_one_voice_in_training_and_in_the_test(experiment):
    for name in "train", "valid", "test":
        folder = experiment.workdir / "data" / name
        speakers = {key: key for key in read_table(folder / "utt2spk")}
        write_table(folder / "utt2spk", speakers | ({"u0001": "eve"} if name == "test" else {}))
        (folder / "spk2utt").unlink()
    experiment.execute([2, 3, 4])
    shutil.rmtree(experiment.folder)
    toy.export_untrained(experiment.run())
    experiment.decode()
    workspace = experiment.run().workspace()
    speaker = workspace.train[-1].task.conditions[0]
    stores = (TokenStore(workspace.tokens_dir(name, speaker)) for name in ("train", "test"))
    train, test = ({store.read(row).item() for row in range(4)} for store in stores)
    assert train == test and len(train) == 1
    listed = read_rejections(experiment.tts / "listed.tsv")
    assert [row.id for row in listed if "never saw" in row.reason] == ["u0001"]
    model = SpeechLM.from_pretrained(experiment.folder / "model")
    assert model.speakers == ["unknown_speaker"]


def test_a_conversation_that_cannot_be_scored_is_listed_and_has_no_likelihood(
    tmp_path, tiny_models
):
    experiment = make_experiment(
        tmp_path, *tiny.settings(tiny_models)["llama"], "data.mix=[dialogue]"
    )
    faulty = {"mute": [["user", "text", "red"]]}
    faulty["lost"] = [["user", "audio", "absent.wav"], ["assistant", "text", "red"]]
    lines = [json.dumps({"example_id": key, "messages": turns}) for key, turns in faulty.items()]
    (chat := tmp_path / "data/chat").mkdir()
    sound = (tmp_path / "data/test/dialogue.jsonl").read_text()
    (chat / "dialogue.jsonl").write_text(sound + "\n".join(lines))
    experiment.execute([2, 3, 4, 7], "data.test_sets=[chat]")
    before, after = (experiment.folder / "decode/dialogue" / name for name in ("test", "chat"))
    assert read_table(after / "text") == read_table(before / "text") | dict.fromkeys(faulty, "")
    assert read_table(after / "likelihood") == read_table(before / "likelihood")
    reasons = {row.id: row.reason for row in read_rejections(after / "listed.tsv")}
    assert "no answer" in reasons["mute"] and "absent.wav" in reasons["lost"]


def test_each_utterance_is_decoded_in_its_own_language(tmp_path, tiny_models):
    experiment = make_experiment(
        tmp_path,
        *tiny.settings(tiny_models)["whisper"],
        "model.whisper.language=German",
        "decode.text.max_frames=20",
    )
    german, model = read_table(experiment.asr / "text"), SpeechLM.from_pretrained(experiment.folder)
    (tmp_path / "data/test/utt2lang").write_text("u0000 en-US\nu0001 tw\nu0002 fr\nu0003 eng\n")
    experiment.execute([2, 3, 4, 7])
    clips = read_table(tmp_path / "data/test/wav.scp")
    english = {
        key: model.transcribe(clips[key], language="EN", max_frames=20)
        for key in ("u0000", "u0003")
    }
    assert read_table(experiment.asr / "text") == german | english != german


@pytest.mark.parametrize(
    ("name", "overrides", "key"),
    [
        ("bert", ["decode.text.beam_size=2"], "decode.text.beam_size"),
        ("ctc", ["data.mix=[mt]", "decode.text.ctc_weight=0.3"], "decode.text.ctc_weight"),
        ("ctc", ["data.mix=[asr, mt]", "decode.text.ctc_weight=0.3"], None),
        ("ctc", ["data.mix=[se]", "decode.tasks.se.max_frames=9"], "se.max_frames"),
        ("whisper", ["augment.condition_dropout=0.1", "decode.tasks.asr.guidance=2"], "guidance"),
    ],
)
def test_a_setting_that_would_be_ignored_stops(plain_workdir, tiny_models, name, overrides, key):
    config = toy.make_run(plain_workdir, *tiny.settings(tiny_models)[name], *overrides).config
    if key is None:
        check_settings(config)
    else:
        with pytest.raises(UserError, match=f"{key} would be ignored"):
            check_settings(config)
