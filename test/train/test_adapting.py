"""`train.init_from`: tokenizers that grow, and weights that follow them."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from speechlm.config import Config, TrainConfig
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.folder import WEIGHTS, ModelFolder
from speechlm.sequence.builder import Segment
from speechlm.sequence.layouts import layout_for
from speechlm.sequence.vocabulary import Pace, Vocabulary
from speechlm.tokenizers.base import TokenSpace
from speechlm.tokenizers.folder import train_tokenizer
from speechlm.tokenizers.types.label import LabelConfig
from speechlm.tokenizers.types.log_mel import LogMelConfig
from speechlm.tokenizers.types.pretrained import PretrainedTextConfig
from speechlm.tokenizers.types.sentencepiece import SentencePieceConfig
from speechlm.train.adapting import initialise_from
from speechlm.train.optimization import build_optimizer

OLD, NEW = ["the cat sat", "the hat", "sat at the cat"], ["the çat", "añ έν"]
SMALL = CausalConfig(hidden_size=8, layers=1, heads=2, ctc_weight=0.5)


def trained(folder, config, texts, source=None):
    folder.mkdir()
    return train_tokenizer("text", config, texts, folder, source)


@pytest.mark.parametrize(
    "config",
    [
        LabelConfig(type="label"),
        *(
            SentencePieceConfig(type="sentencepiece", model_type=t)
            for t in ("bpe", "unigram", "char", "word")
        ),
    ],
)
def test_an_extended_tokenizer_keeps_its_ids_and_writes_the_new_text(tmp_path, config):
    old = trained(tmp_path / "old", config, OLD)
    new = trained(tmp_path / "new", config, NEW, tmp_path / "old")
    assert all(np.array_equal(old.encode(text), new.encode(text)) for text in OLD)
    assert [new.decode(new.encode(text)) for text in NEW] == NEW
    assert [old.decode(old.encode(text)) for text in NEW] != NEW


@pytest.mark.parametrize(
    "config",
    [SentencePieceConfig(type="sentencepiece", model_type="char"), LabelConfig(type="label")],
)
def test_another_tokenizer_than_the_sources_stops(tmp_path, config):
    trained(tmp_path / "old", SentencePieceConfig(type="sentencepiece"), OLD)
    with pytest.raises(UserError, match=r"tokenizers.text.(model_)?type is .* was trained with"):
        trained(tmp_path / "new", config, NEW, tmp_path / "old")


def test_a_pretrained_tokenizer_remembers_what_the_source_saw(tmp_path, tiny_models):
    config = PretrainedTextConfig(type="pretrained", model=str(tiny_models / "llama"))
    trained(tmp_path / "old", config, ["red"])
    new = trained(tmp_path / "new", config, ["blue"], tmp_path / "old")
    assert new.space.seen == sorted(new.encode("red blue")[:, 0])


def test_a_pretrained_tokenizer_may_be_renamed_but_not_replaced(tmp_path, tiny_models):
    def config(name):
        return PretrainedTextConfig(type="pretrained", model=str(tiny_models / name))

    old = trained(tmp_path / "old", config("llama"), ["red"])
    same = trained(tmp_path / "same", config("gpt2"), ["blue"], tmp_path / "old")
    assert np.array_equal(same.encode("red blue"), old.encode("red blue"))
    with pytest.raises(UserError, match=r"whisper', but the model in train.init_from has the tok"):
        trained(tmp_path / "other", config("whisper"), ["blue"], tmp_path / "old")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("key", "values"), [("causal", [True, False]), ("chat_template", ["auto", "none"])]
)
def test_a_setting_that_changes_the_tokens_stops_also_at_its_default(
    tmp_path, tiny_models, key, values, order
):
    config = PretrainedTextConfig(type="pretrained", model=str(tiny_models / "llama"))
    if key == "causal":
        config = LogMelConfig(type="log_mel", trim_silence=False, normalize_loudness=False)
    was, now = values[::order]
    trained(tmp_path / "old", replace(config, **{key: was}), [])
    with pytest.raises(UserError, match=f"{key} is {now!r}, but .* was trained with {was!r}"):
        trained(tmp_path / "new", replace(config, **{key: now}), [], tmp_path / "old")


def test_a_pretrained_tokenizer_that_lacks_the_script_stops(tmp_path, tiny_models):
    with pytest.raises(UserError, match=r"no token for 50% .* 'red красный'"):
        trained(
            tmp_path / "t",
            PretrainedTextConfig(type="pretrained", model=str(tiny_models / "bert")),
            ["red красный"],
        )


def network(tasks, letters, config=SMALL, seen=None, **more):
    spaces = {
        "text": TokenSpace(modality="text", streams=1, codebook_size=letters, seen=seen),
        "audio": TokenSpace(modality="audio", streams=3, codebook_size=4),
    }
    return MultiStreamLM(config, Vocabulary(tasks, spaces | more, ["text", "audio"], "delay"))


def export(model, folder):
    digests = dict.fromkeys(model.vocabulary.spaces, "old")
    ModelFolder(folder, Config(model=SMALL), model.vocabulary, {}, digests, [1]).write_header()
    save_file(model.state_dict(), folder / WEIGHTS)


def logits(model):
    codes, text = np.arange(12).reshape(4, 3) % 4, np.array([[1], [4]])
    turns = [("audio", "user", codes), ("text", "assistant", text), ("audio", "assistant", codes)]
    example = layout_for(model.vocabulary, SMALL).example("tts", [Segment(*t) for t in turns], [0])
    return model.target_logits(pack([example], model.vocabulary))


@torch.no_grad()
def test_with_new_tokens_and_tasks_the_model_still_gives_the_sources_scores(tmp_path):
    label = TokenSpace(modality="label", streams=1, codebook_size=2)
    old, new = network(["tts"], 5), network(["asr", "tts"], 8, a_label=label)
    export(old, tmp_path)
    initialise_from(new, tmp_path, {})
    before, after = logits(old), logits(new)
    torch.testing.assert_close(after["audio"], before["audio"])
    for head in ("text", CTC):
        torch.testing.assert_close(after[head][..., [0, 1, 2, 3, 4, 8]], before[head])
        assert (after[head][..., 5:8].amax(dim=-1) < before[head].amax(dim=-1)).all()


def speaker(letters, **more):
    spaces = {
        "text": TokenSpace(modality="text", streams=1, codebook_size=letters),
        "audio": TokenSpace(modality="audio", streams=3, codebook_size=4, channels=3),
    }
    paces = {"tts": Pace([2] * (letters + 1), 0, {}, 0, [[0.5, 1]] * (letters + 1))}
    vocabulary = Vocabulary(["tts"], spaces, spaces, "parallel", paces=paces, **more)
    return MultiStreamLM(SMALL, vocabulary)


@torch.no_grad()
def test_a_speaker_keeps_its_states_and_level_head_and_another_head_starts_anew(tmp_path):
    direct = {"non_autoregressive": {"tts": "audio"}}
    old, new, other = speaker(5, **direct), speaker(8, **direct), speaker(5)
    export(old, tmp_path)
    initialise_from(new, tmp_path, {})
    torch.testing.assert_close(logits(new)["audio"], logits(old)["audio"])
    fresh = other.heads["audio_head"].weight.clone()
    initialise_from(other, tmp_path, {})
    assert torch.equal(other.heads["audio_head"].weight, fresh)


@pytest.mark.parametrize("copies", [(False, True), (True, False), (True, True)])
def test_copying_a_voice_can_be_added_dropped_or_kept(tmp_path, copies):
    direct = {"non_autoregressive": {"tts": "audio"}}
    old, new = (speaker(5, **direct, copied_voices={"tts": "audio"} if c else {}) for c in copies)
    export(old, tmp_path)
    fresh = {name: tensor.clone() for name, tensor in new.state_dict().items()}
    initialise_from(new, tmp_path, {})
    assert any(name.startswith("voices.") for name in fresh) == copies[1]
    for name in fresh.keys() - {"embedding.weight"}:
        assert new.state_dict()[name].equal(old.state_dict().get(name, fresh[name])), name


@torch.no_grad()
def test_ctc_follows_its_tokens_when_more_have_been_seen(tmp_path):
    old, new = network(["tts"], 6, seen=[1, 4]), network(["tts"], 6, seen=[1, 2, 4])
    export(old, tmp_path)
    initialise_from(new, tmp_path, {})
    torch.testing.assert_close(logits(new)[CTC][:, [0, 1, 3, 4]], logits(old)[CTC])


@pytest.mark.parametrize("change", [{"hidden_size": 16}, {"layers": 2}, {"heads": 1}])
def test_another_network_than_the_sources_stops(tmp_path, change):
    export(network(["tts"], 5), tmp_path)
    with pytest.raises(UserError, match="same `model` section"):
        initialise_from(network(["tts"], 5, replace(SMALL, **change)), tmp_path, {})


def test_a_source_with_more_tokens_or_damaged_weights_stops(tmp_path):
    export(network(["tts"], 8), tmp_path)
    with pytest.raises(UserError, match=r"tokenizers.text is not that of"):
        initialise_from(network(["tts"], 5), tmp_path, {})
    os.truncate(tmp_path / WEIGHTS, 3000)
    with pytest.raises(UserError, match="safetensors is damaged"):
        initialise_from(network(["tts"], 8), tmp_path, {})


def test_a_run_that_began_with_tokenizers_of_its_own_still_resumes(tmp_path):
    old, new = network(["tts"], 8), network(["tts"], 5)
    export(old, tmp_path)
    initialise_from(new, tmp_path, {}, resuming=True)
    torch.testing.assert_close(new.backbone.state_dict(), old.backbone.state_dict())


def test_only_what_no_published_model_brings_takes_the_new_rate(untrained):
    model = untrained("trainable_wav2vec2")[2]
    groups = build_optimizer(model, TrainConfig(lr=0.5, new_lr=2)).param_groups
    scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        is_new = name.startswith(("embedding.", "heads.", "listeners.audio_input.projector."))
        assert scales[parameter] == (4 if is_new else 1), name
