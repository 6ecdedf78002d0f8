"""`speechlm audit`, `label` and `transcribe` on a corpus, with a model that is trained here."""

import contextvars
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import toy
import transformers
from chromium import open_browser
from safetensors.torch import save_file
from torch.testing import assert_close

from speechlm import SpeechLM, UserError
from speechlm.api.inputs import make_request
from speechlm.bin import audit, label, score, transcribe
from speechlm.config import DecodeConfig, SearchConfig
from speechlm.data.packing import pack
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.formats.datadir.validation import validate_dir
from speechlm.models.causal_lm.fading import faded
from speechlm.models.folder import WEIGHTS
from speechlm.models.opening import open_model
from speechlm.nn.attention import packed_attention
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import ASSISTANT, resolve_task
from speechlm.stages import s7_decode
from speechlm.stages.s7_decode.shard import ShardDecoder

SENTENCES = [text for text in toy.random_sentences(60, seed=3) if len(text.split()) < 5][:24]


def write_corpus(directory, texts):
    toy.write_set(directory, texts)
    for path in directory.iterdir():
        if path.name not in ("wav.scp", "text", "utt2spk"):
            path.unlink()
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It knows `SENTENCES` by heart."""
    workdir = tmp_path_factory.mktemp("trained")
    for name in "train", "valid", "test":
        write_corpus(workdir / "data" / name, SENTENCES if name == "train" else SENTENCES[:2])
    toy.write_config(workdir / "config.yaml", model={"ctc_weight": 0.3})
    toy.tokenize(workdir)
    run = toy.make_run(workdir)
    data, network = toy.export_untrained(run)
    packed = pack(toy.examples(run.config, data, len(SENTENCES)), data.vocabulary)
    optimizer = torch.optim.Adam(network.eval().parameters(), 0.005)
    for _ in range(120):
        optimizer.zero_grad()
        network.loss(network(packed), packed, {}).loss.mean().backward()
        optimizer.step()
    save_file(network.exported_weights(), run.experiment / "model" / WEIGHTS)
    return run.experiment / "model"


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "train", SENTENCES)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs one in this process, and returns the cells of its lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(s7_decode, "SHARD_UTTERANCES", 8)

    def run(module, *words, status=None):
        monkeypatch.setattr(sys, "argv", ["speechlm", *map(str, words)])
        assert module.main() == status
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    return run


def change(path, **values):
    write_table(path, read_table(path) | values)


def spoil(data):
    """One transcript with a wrong word, one cut by half and one of other words; by their reason."""
    texts = read_table(data / "text")
    wrong, cut, other = [key for key, text in texts.items() if len(text.split()) == 4][:3]
    texts[wrong] = " ".join(["<b>pink</b>", *texts[wrong].split()[1:]])
    texts[cut] = " ".join(texts[cut].split()[:2])
    texts[other] = "one two three"
    write_table(data / "text", texts)
    return {wrong: 'word is "<b>pink</b>"', cut: "it ends before", other: "little of it fits"}


def test_token_losses_add_up_to_the_loss_in_training(model, data):
    decoder = open_model(str(model))
    task = resolve_task("asr", decoder.folder.config)
    request = make_request(decoder, task, [read_table(data / "wav.scp")["u0000"]])
    decoder.generate(task, [request], decoder.folder.config.decode)
    text = Segment("text", ASSISTANT, decoder.tokenizer("text").encode("blue blue red"))
    packed = pack(
        [decoder.layout.example("asr", [*request.segments, text], [0])], decoder.vocabulary
    )
    with torch.no_grad():  # With torch's own CTC.
        expected = decoder.model.loss(decoder.model(packed), packed, {}).loss.item()
    losses = decoder.token_losses(task, request, text)
    assert (len(losses), losses.sum()) == (4, pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("keeps_encoding", [False, True])
def test_whispers_token_losses_are_those_of_transformers(tiny_models, keeps_encoding):
    decoder = open_model(name := str(tiny_models / "whisper"))
    task, tokenizer = resolve_task("asr", decoder.folder.config), decoder.tokenizer("text")
    text = Segment("text", ASSISTANT, tokenizer.encode("red blue"))
    samples = toy.say(["red", "blue"] * 2, "ann")
    clips = (samples, 16000), (np.tile(samples, 9), 16000)
    short, long = requests = [make_request(decoder, task, [clip]) for clip in clips]
    short.language, short.keeps_encoding = "de", keeps_encoding
    decoder.generate(task, requests, DecodeConfig(text=SearchConfig(max_frames=2)))
    assert (short.encoding is not None) == keeps_encoding
    assert decoder.token_losses(task, long, text) is None

    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    marks = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|> red blue<|endoftext|>"
    ids = torch.tensor(tokenizer.inner.encode(marks, add_special_tokens=False))
    with torch.no_grad():
        theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        logits = theirs(features, decoder_input_ids=ids[None, :-1]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[3:], ids[4:], reduction="none")
    np.testing.assert_allclose(decoder.token_losses(task, short, text), expected, atol=0.02)


def test_an_audit_puts_the_spoilt_first_and_loses_no_utterance(model, data, command):
    reasons = spoil(data)
    blank, absent = [key for key in read_table(data / "text") if key not in reasons][:2]
    change(data / "text", **{blank: ""}, u0023=f"{SENTENCES[23].upper()}.")
    change(data / "wav.scp", **{absent: "absent.wav"})
    ids, scores, why = zip(*command(audit, model, data), strict=True)
    assert sorted(ids) == list(read_table(data / "text"))
    assert list(map(float, scores)) == sorted(map(float, scores), reverse=True)
    assert (ids[:2], scores[:2]) == ((blank, absent), ("inf", "inf"))
    assert "transcript is empty" in why[0] and "absent.wav" in why[1]
    assert set(ids[2:5]) == set(reasons)
    assert all(reasons[key] in reason for key, reason in zip(ids[2:5], why[2:], strict=False))
    assert set(why[5:]) == {"the model hears the same words"} and float(scores[5]) < 0.5

    with open_browser() as browser:
        browser.get(Path("audit-train/audit.html").absolute().as_uri())
        articles = browser.find_elements("css selector", "article")
        assert [one.text.split()[0] for one in articles] == list(ids[2:])
        assert "<b>pink</b>" in browser.find_element("css selector", ".worst").text
        seconds = browser.execute_async_script(
            "const audio = document.querySelector('audio');"
            "audio.onended = () => arguments[0](audio.duration); audio.play();"
        )
    assert seconds == pytest.approx(0.48, abs=0.01)


def test_a_clip_beyond_the_context_is_neither_judged_nor_labelled(model, command, tmp_path):
    data = write_corpus(tmp_path / "long", ["red " * 700])
    [[_, doubt, reason]] = command(audit, model, data)
    assert doubt == "inf" and reason.startswith("not judged: too long for the model")
    with pytest.raises(UserError, match=r"no utterance could be transcribed.*too long"):
        command(label, model, data, "out")


def test_an_audit_adds_ctcs_loss_under_faded_layers(command, monkeypatch, tmp_path):
    for name in "train", "valid", "test":
        data = write_corpus(tmp_path / "data" / name, SENTENCES[:2])
    audio = {"type": "log_mel", "sample_rate": toy.RATE, "channels": 12}
    config = {"tokenizers": {"audio": audio}, "model": {"ctc_weight": 0.5}}
    toy.write_config(tmp_path / "config.yaml", **config)
    toy.tokenize(tmp_path)
    toy.export_untrained(run := toy.make_run(tmp_path))
    decoder = open_model(model := str(run.experiment / "model"))
    network, task = decoder.model.requires_grad_(False), resolve_task("asr", run.config)
    request = make_request(decoder, task, [read_table(data / "wav.scp")["u0000"]])
    decoder.generate(task, [request], run.config.decode)
    text = Segment("text", ASSISTANT, decoder.tokenizer("text").encode(SENTENCES[0]))
    # Without attention, to fade a layer is to scale one matrix.
    for layer in network.layers():
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.mul_(1000)
    losses = decoder.faded_losses(task, request, text)
    with faded(network.layers()):
        given = torch.randn(5, 32), torch.arange(5), packed_attention([5], network.device)
        rows = torch.tensor([1, 4])
        assert_close(network.transform_rows(*given, rows), network.transform(*given)[rows])
    for layer in network.layers():
        layer.mlp.down_proj.weight.div_(4)
    example = decoder.layout.example("asr", [*request.segments, text], [0])
    packed = pack([example], decoder.vocabulary)
    sums = network.loss(network(packed), packed, {})
    assert losses.sum() == pytest.approx((2 * sums.loss - sums.nll).item(), rel=1e-4)

    def scores(output):
        lines = sorted(command(audit, model, data, "--output", output))
        return np.array([float(score) for _, score, _ in lines])

    whole = scores("faded")
    monkeypatch.setattr(type(decoder), "faded_losses", lambda *_: None)
    assert (whole > scores("plain") + 0.1).all()


@pytest.mark.parametrize("module", [audit, label])
def test_an_interrupted_command_goes_on_where_it_was(model, data, command, monkeypatch, module):
    def result(name):
        lines = command(module, model, data, *["--output"] * (module is audit), name)
        return lines, [path.read_bytes() for path in sorted(Path(name).glob("[tu]*"))]

    def decode(self, ids):
        seen.extend(ids)
        if len(seen) == 16:
            raise KeyboardInterrupt
        return original(self, ids)

    whole, original, seen = result("whole"), ShardDecoder.decode, []
    monkeypatch.setattr(ShardDecoder, "decode", decode)
    with pytest.raises(KeyboardInterrupt):
        result("broken")
    assert result("broken") == result("broken") == whole
    assert len(seen) == len(SENTENCES) + 8


def test_label_writes_a_directory_to_train_on(model, data, command, tmp_path):
    texts = read_table(data / "text")
    write_table(data / "text", dict.fromkeys(texts, ""))
    soundfile.write(tmp_path / "silence.wav", np.zeros(4000), toy.RATE)
    change(data / "wav.scp", u0000="absent.wav", u0001=str(tmp_path / "silence.wav"))
    command(label, model, data, out := tmp_path / "out")
    del texts["u0000"]
    assert read_table(out / "text") == texts | {"u0001": ""}
    assert read_table(out / "utt2spk").items() <= read_table(data / "utt2spk").items()
    silent, *others = map(float, read_table(out / "utt2confidence").values())
    assert silent == 0 and 0.5 < min(others) <= max(others) <= 1
    assert [row.id for row in read_rejections(out / "rejected.tsv")] == ["u0000"]

    command(label, model, data, out, "--min-confidence", 0.5)
    assert [row.id for row in read_rejections(out / "unsure.tsv")] == ["u0001"]
    assert validate_dir(out).utterances == len(read_table(out / "wav.scp")) == len(others)


def test_audit_and_label_read_the_columns_that_they_are_told_of(model, data, command, tmp_path):
    clips, texts = read_table(data / "wav.scp"), read_table(data / "text")
    rows = (f"{key},{clips[key]},{texts[key]},wrong\n" for key in clips)
    (manifest := tmp_path / "odd.csv").write_text("id,mic,said,text\n" + "".join(rows))
    options = "--column=audio=mic", "--column=text=said"
    judged = contextvars.copy_context().run(command, audit, model, manifest, *options)
    assert judged == command(audit, model, data)
    contextvars.copy_context().run(command, label, model, manifest, "out", *options)
    assert read_table(tmp_path / "out/text") == texts


def test_confidence_follows_the_labelled_set(model, data, command, tmp_path):
    labelled = shutil.copytree(data, tmp_path / "labelled")
    change(labelled / "text", **dict.fromkeys(list(read_table(data / "text"))[::2], "pink"))
    command(label, model, data, "out", "--calibrate", labelled)
    confidences = list(map(float, read_table(tmp_path / "out/utt2confidence").values()))
    assert np.mean(confidences) == pytest.approx(0.5, abs=0.02)

    command(label, model, data, "out", "--set", "decode.text.max_frames=2")
    cut_off = [len(text.split()) > 2 for text in SENTENCES]
    confidences = read_table(tmp_path / "out/utt2confidence").values()
    assert [float(value) == 0 for value in confidences] == cut_off


def test_mistakes_are_refused_and_nothing_is_overwritten(model, data, command, tmp_path):
    few = write_corpus(tmp_path / "few", SENTENCES[:3])
    for words, message in [
        ([few], "was not written by `speechlm label`"),
        ([data / "out"], "overlaps the data"),
        (["out", "--calibrate", few], "calibration needs 20"),
        (["out", "--min-confidence", 1], "Lower --min-confidence"),
    ]:
        with pytest.raises(UserError, match=message):
            command(label, model, data, *words)
    command(label, model, data, "out")
    change(tmp_path / "out/text", u0000="mended")
    with pytest.raises(UserError, match="edited by someone else"):
        command(label, model, data, "out")
    with pytest.raises(UserError, match="belongs to `speechlm label`"):
        command(audit, model, data, "--output", "out/.label/data")
    write_table(tmp_path / "mute/text", {"a": "red"})
    with pytest.raises(UserError, match=r"^mute has no wav\.scp"):
        command(label, model, "mute", "of_mute")
    write_table(tmp_path / "mute/wav.scp", {"a": "absent.wav"})
    with pytest.raises(UserError, match=r"absent\.wav.*\n.* is made from mute"):
        command(label, model, "mute", "of_mute")
    (few / "text").unlink()
    with pytest.raises(UserError, match="has no text"):
        command(audit, model, few)


def test_transcribe_takes_a_manifest_a_shard_or_a_url(model, data, command, tmp_path, monkeypatch):
    import fsspec
    import pyarrow.parquet

    paths = read_table(data / "wav.scp")
    (tmp_path / "a.csv").write_text(f"id,path,text\na,{paths['u0000']},\n")
    clips = {"id": ["b"], "audio": [{"bytes": Path(paths["u0001"]).read_bytes()}]}
    pyarrow.parquet.write_table(pyarrow.table(clips), tmp_path / "b.parquet")
    lines = command(transcribe, model, tmp_path / "a.csv", tmp_path / "b.parquet", status=0)
    assert lines == [["a", SENTENCES[0]], ["b", SENTENCES[1]]]

    urls = [f"memory://{tmp_path.name}/{name}" for name in ("set/b.parquet", "c d.wav", "set")]
    fsspec.filesystem("memory").put(str(tmp_path / "b.parquet"), urls[0])
    fsspec.filesystem("memory").put(paths["u0002"], urls[1])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    lines = command(transcribe, model, *urls, status=0)
    assert lines == [["b", SENTENCES[1]], [urls[1], SENTENCES[2]], ["b", SENTENCES[1]]]
    assert not any(scratch.rglob("*.*"))
    with pytest.raises(UserError, match="names no file"):
        command(transcribe, model, f"{urls[1]}.absent")


def test_transcribe_prints_the_ids_of_a_directory_for_score(model, data, command, tmp_path):
    paths = read_table(data / "wav.scp")
    segments = {key: f"{key} 0 -1" for key in paths}
    write_table(data / "segments", segments | {"u0000": "u0001 0 -1", "u0002": "absent 0 1"})
    lines = command(transcribe, model, data, paths["u0002"], status=2)
    assert lines.pop() == [paths["u0002"], SENTENCES[2]]
    assert dict(lines) == read_table(data / "text") | {"u0000": SENTENCES[1], "u0002": ""}

    change(data / "text", u0000=SENTENCES[1])
    (tmp_path / "hyp").write_text("".join(f"{key}\t{text}\n" for key, text in lines))
    printed = command(score, "--ref", data / "text", "--hyp", "hyp")
    assert printed[1][0].startswith(f"0 sub, {len(SENTENCES[2].split())} del, 0 ins")

    change(data / "wav.scp", u0001="echo |")
    with pytest.raises(UserError, match="allow-commands"):
        list(SpeechLM.from_pretrained(model).transcribe_corpus(data))
