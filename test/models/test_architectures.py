"""Many of transformers' architectures give its own losses, or are refused before any work."""

import pytest
import torch
from architectures import (
    CHANGES,
    KINDS,
    LAYERS,
    build,
    check_config,
    gradient,
    our_losses,
    texts,
    their_losses,
    tiny_config,
)
from decoding import greedy_text
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from speechlm.config.model import LoraConfig
from speechlm.errors import UserError
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.pretrained import PretrainedLM
from speechlm.nn.precision import set_precision, settled_precision
from speechlm.nn.sources import Sources
from speechlm.sequence.builder import TokenSequence

FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
LONG_ROPE = {"max_position_embeddings": 8192, "original_max_position_embeddings": 1024}
LONG_ROPE |= {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **FACTORS}}


def assert_close(ours, theirs, tolerance=2e-5):
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_alone_together_piped_and_recomputed_the_losses_are_those_of_transformers(kind):
    ours, theirs = build(tiny_config(kind, **CHANGES.get(kind, {})))
    assert ours.training and ours.packs == KINDS[kind]
    expected = their_losses(theirs)
    with torch.no_grad():
        assert_close(our_losses(ours, slice(1)), expected[:1])
        assert_close(our_losses(ours), expected)
    spans = [range(1), range(1, LAYERS - 1), range(LAYERS - 1, LAYERS)]
    ours.checkpoint_activations()
    assert_close(losses := our_losses(ours, spans=spans), expected)
    assert_close(gradient(losses, ours.backbone), gradient(expected, theirs), 2e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_greedy_search_gives_the_tokens_of_generate_as_sequences_join_and_leave(kind):
    ours, theirs = build(tiny_config(kind, **CHANGES.get(kind, {})))
    prompts, counts = texts(), [7, 3, 6]
    sequences = [TokenSequence([ours.vocabulary.rows("text", text)], []) for text in prompts]
    found = greedy_text(ours.eval(), sequences, counts, batch_size=2)
    theirs.generation_config = GenerationConfig(pad_token_id=-1)
    for tokens, text, count in zip(found, prompts, counts, strict=True):
        ids = torch.from_numpy(text.T)
        expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        assert tokens == expected[0, -count:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_by_default_a_gpu_takes_bf16_unless_the_backbone_cannot(kind):
    ours, theirs = build(tiny_config(kind, **CHANGES.get(kind, {})))
    precision = settled_precision(ours, "auto", has_bf16=True)
    assert precision == ("fp32" if kind == "xglm" else "bf16")
    set_precision(ours, precision, torch.device("cpu"))
    with torch.no_grad():
        assert_close(our_losses(ours), their_losses(theirs), 0.02)


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "bloom", "mamba"])
@torch.no_grad()
def test_dropout_works_in_any_kind_of_layer(kind):
    ours, theirs = build(tiny_config(kind), dropout=0.2)
    ours.dropout.forward = lambda embeddings: embeddings
    together = our_losses(ours)
    assert_close(our_losses(ours, slice(2, 3)), together[2:])
    assert not torch.allclose(together, their_losses(theirs), rtol=1e-3)


@pytest.mark.parametrize("kind", ["mixtral", "gemma2", "gemma3"])
@torch.no_grad()
def test_an_export_computes_what_the_adapted_model_does(kind):
    adapted, _ = build(tiny_config(kind, **CHANGES.get(kind, {})))
    adapted.add_lora(LoraConfig(rank=2))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.05)
    stored = Sources(adapted.architectures | {"backbone": adapted.backbone.config.to_dict()})
    exported = PretrainedLM(CausalConfig(pretrained=kind), adapted.vocabulary, sources=stored)
    exported.load_exported(adapted.exported_weights())
    assert_close(our_losses(exported), our_losses(adapted))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gemma3", ["train.pipeline_stages=2", "model.lora.targets=[q_proj]"]),
        ("gpt2", ["model.layers=12", "model.bidirectional_conditions=true"]),
        ("distilbert", ["model.family=masked_lm", "data.mix=[mlm]", "train.pipeline_stages=3"]),
        ("whisper", ["train.pipeline_stages=8", "model.lora.rank=2"]),
    ],
)
def test_a_model_of_full_size_is_accepted_from_its_config(tmp_path, kind, overrides):
    check_config(tmp_path, AutoConfig.for_model(kind), *overrides)


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("gemma3n_text", "seed=0", "is a gemma3n_text model, which gives other logits"),
        ("gemma4_text", "seed=0", "is a gemma4_text model, which gives other logits"),
        ("xlm", "model.family=causal_lm", "is a xlm model, which looks ahead"),
        ("electra", "model.family=causal_lm", "is a electra model, which embeds at another width"),
        ("moshi", "seed=0", "is a moshi model, which embeds 129 tokens but predicts 128"),
        ("xglm", "train.precision=bf16", "is bf16, but a xglm model mixes .* fp32 or auto"),
        ("bart", "seed=0", "is a bart model, which is no causal LM"),
        ("zaya", "train.pipeline_stages=2", "is 2, but the layers of a zaya model share more"),
        ("gemma3", "train.pipeline_stages=5", "has 4 layer.*4 or less"),
        ("whisper", "train.pipeline_stages=9", "has 8 layer"),
        ("llama", "model.layers=2", "model.layers is 2, but .* has its own size"),
        ("gpt2", "tokenizers.text.type=sentencepiece", "takes 1024 positions"),
        ("gpt2", "data.mix=[audiolm]", "takes 1024 positions"),
        ("olmo3", "model.bidirectional_conditions=true", "Remove that setting"),
        ("llama", "model.lora.targets=[qproj]", "no layer is called 'qproj'"),
        ("llama", "model.lora.targets=[embed_tokens, mlp]", "'mlp' takes no adapter.*up_proj"),
        ("mamba", "model.lora.targets=[out_proj]", "model.lora: .*'out_proj' is incompatible"),
        ("gemma", "model.lora.targets=[lm_head]", "embed_tokens.weight and lm_head.weight are one"),
        ("llama4_text", "model.lora.rank=2", "llama4_text model that cannot be adapted"),
    ],
)
def test_what_would_be_another_model_is_refused_from_the_config(tmp_path, kind, override, message):
    with pytest.raises(UserError, match=message):
        check_config(tmp_path, tiny_config(kind), override)


def test_a_context_in_which_batch_mates_change_the_positions_is_refused(tmp_path):
    hf_config = tiny_config("phi3", **LONG_ROPE)
    check_config(tmp_path, hf_config, "model.max_length=1024")
    with pytest.raises(UserError, match=r"is a phi3 model.*passes 1024. Set model.max_length"):
        check_config(tmp_path, hf_config)


def test_a_model_that_does_not_shrink_is_still_held_to_its_layers(tmp_path, monkeypatch):
    hf_config = tiny_config("zaya")
    monkeypatch.setattr("speechlm.nn.miniature.MOST_PARAMETERS", 0)
    check_config(tmp_path, hf_config, "train.pipeline_stages=2")  # Only a trial would refuse it.
    with pytest.raises(UserError, match="has 4 layer"):
        check_config(tmp_path, hf_config, "train.pipeline_stages=5")


@torch.no_grad()
def test_running_rwkv_does_not_rescale_its_weights(tmp_path):
    hf_config = tiny_config("rwkv", rescale_every=1)
    (saved := AutoModelForCausalLM.from_config(hf_config)).save_pretrained(tmp_path)
    backbone = Sources().backbone(CausalConfig(pretrained=str(tmp_path)))
    backbone(input_ids=torch.arange(4)[None])
    torch.testing.assert_close(backbone.state_dict(), saved.state_dict())
