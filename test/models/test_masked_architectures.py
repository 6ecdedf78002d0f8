"""Many of transformers' masked LMs give its own losses on pairs of texts, or are refused."""

import copy

import numpy as np
import pytest
import tiny
import torch
from architectures import check_config, gradient, tiny_config
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.models.masked_lm.config import MaskedConfig
from speechlm.models.masked_lm.decoder import encode_masked
from speechlm.models.preflight import network_over
from speechlm.nn.precision import set_precision, settled_precision
from speechlm.sequence.builder import Target, TokenSequence
from speechlm.tokenizers.folder import load_tokenizer, train_tokenizer
from speechlm.tokenizers.types.pretrained import PretrainedTextConfig

PACKED = ["bert", "albert", "distilbert", "electra", "eurobert", "nomic_bert"]
PADDED = ["roberta", "xlm-roberta", "modernbert", "deberta-v2", "mpnet", "flaubert"]
# Of the first text of each pair, and of the second.
LENGTHS = [(9, 14), (2, 3), (5, 6)]


def masked_config(kind):
    hf_config = tiny_config(kind)
    hf_config.is_decoder = False
    return hf_config


def pairs():
    generator = np.random.default_rng(0)
    return [(generator.integers(8, 100, (sum(both), 1)), both[0]) for both in LENGTHS]


def their_losses(model):
    losses = []
    for text, first in pairs():
        ids = torch.from_numpy(text.T)
        inputs = {"token_type_ids": (torch.arange(len(text)) >= first).long()[None]}
        inputs = inputs if getattr(model.config, "type_vocab_size", 0) > 1 else {}
        logits = model(input_ids=ids, **inputs).logits[0]
        losses.append(cross_entropy(logits[first:], ids[0, first:], reduction="sum"))
    return torch.stack(losses)


def our_losses(model):
    vocabulary = model.vocabulary
    sequences = [
        TokenSequence([vocabulary.rows("text", text)], [Target("text", n, text[n:])], prefix=n)
        for text, n in pairs()
    ]
    packed = pack(sequences, vocabulary)
    return model.loss(model(packed), packed, {}).loss


@pytest.mark.parametrize("kind", PACKED + PADDED)
def test_plain_recomputed_and_in_bf16_the_losses_are_those_of_transformers(kind):
    torch.manual_seed(0)
    theirs = AutoModelForMaskedLM.from_config(masked_config(kind)).eval()
    assert theirs.config.hidden_size <= 256  # Wider random layers magnify bf16's rounding.
    ours = network_over(copy.deepcopy(theirs), MaskedConfig(pretrained=kind, family="masked_lm"))
    assert ours.training and ours.packs == (kind in PACKED)
    expected = their_losses(theirs)
    torch.testing.assert_close(our_losses(ours), expected)
    ours.checkpoint_activations()
    wanted = gradient(expected, theirs)
    assert (gradient(our_losses(ours), ours.backbone) - wanted).norm() < 2e-4 * wanted.norm()
    assert settled_precision(ours, "auto", has_bf16=True) == "bf16"
    set_precision(ours, "bf16", torch.device("cpu"))
    torch.testing.assert_close(our_losses(ours), expected, rtol=0.03, atol=0)


def test_dropout_is_refused_where_the_layers_cannot_take_it(tmp_path):
    hf_config, family = masked_config("squeezebert"), ("model.family=masked_lm", "data.mix=[mlm]")
    check_config(tmp_path, hf_config, *family)
    with pytest.raises(UserError, match=r"model.dropout .* squeezebert model. Set it to 0"):
        check_config(tmp_path, hf_config, *family, "model.dropout=0.1")


@pytest.mark.parametrize(("kind", "positions"), [("roberta", 34), ("mpnet", 34), ("bert", 32)])
@torch.no_grad()
def test_the_context_is_what_the_model_takes_if_its_tokenizer_does_not_say(
    untrained, tmp_path, kind, positions
):
    sizes = tiny.SIZES | {"max_position_embeddings": positions, "intermediate_size": 48}
    tiny.save_language_model("bert", tmp_path, AutoConfig.for_model(kind, vocab_size=64, **sizes))
    *_, model = untrained("bert", f"model.pretrained={tmp_path}")
    context = model.family.context_length(model.vocabulary.native_space)
    theirs = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert theirs(torch.full((1, context), 9)).logits.shape[1] == context
    with pytest.raises((IndexError, RuntimeError)):
        theirs(torch.full((1, context + 1), 9))


@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"],
)
def test_a_typed_mask_leaves_the_other_tokens_as_in_the_whole_sentence(hub, tmp_path, name):
    config = PretrainedTextConfig(type="pretrained", model=hub(name, weights=""))
    train_tokenizer("text", config, [], tmp_path)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(name)
    for text in "the {0} is busy", "hold the {0}, or a {0}.", "one {0} {0} IS FREE", "my {0}":
        ids = np.array(theirs.encode(text.format("line"), add_special_tokens=False))
        ids[ids == theirs.encode("a line", add_special_tokens=False)[1]] = theirs.mask_token_id
        for mask in "[MASK]", "<mask>":
            assert encode_masked(ours, text.format(mask))[:, 0].tolist() == ids.tolist()
