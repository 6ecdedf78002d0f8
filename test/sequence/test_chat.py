"""Chat templates and instructions, against transformers' own ids, loss and `generate`."""

import json

import numpy as np
import pytest
import tiny
import torch
import toy
import transformers
import yaml
from sample_data import json_lines, write_files
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from speechlm import SpeechLM
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.sequence.layouts import layout_for
from speechlm.tokenizers.common.chat_template import CLIP, CLIP_ID, ChatTemplate

END = "<|end|>"
TEMPLATES = {
    "chatml": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind<|end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('the system comes first') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}",
    # It trims, and the space before an answer joins its first word.
    "inst": "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}<|end|>"
    "{% else %}<|start|>[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}",
}
TALKS = [
    [("user", "red?"), ("assistant", "green")],
    [("system", "blue"), ("user", "\n red  \n\n\tgrün\n"), ("assistant", "white\n\n  red")],
    [
        ("user", "red"),
        ("assistant", "red"),
        ("user", "a"),
        ("user", "b"),
        ("assistant", "blue red"),
    ],
]
DMEL = "tokenizers.audio={sample_rate: 8000, channels: 12, frame_rate: 25}"


def messages(talk):
    return [{"role": role, "content": content} for role, content in talk]


def make_tokenizer(kind="bytes", template="chatml"):
    inner = Tokenizer(models.BPE())
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder, alphabet = decoders.Metaspace(), [*map(chr, range(9, 256))]
    trainer = trainers.BpeTrainer(
        special_tokens=["</s>", "<|start|>", END], initial_alphabet=alphabet, show_progress=False
    )
    texts = ["system user\n\n assistant red green blue white\n\n \n", *tiny.WORDS, "user", "system"]
    inner.train_from_iterator([*texts, "assistant"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATES[template]
    )


def their_ids(tokenizer, talk, **options):
    return tokenizer.apply_chat_template(messages(talk), return_dict=False, **options)


def check_template(tokenizer, end):
    template = ChatTemplate(tokenizer)
    for talk in TALKS:
        ids, answers = template.encode(messages(talk))
        theirs = their_ids(tokenizer, talk)
        assert ids == theirs[: len(ids)] and not tokenizer.decode(theirs[len(ids) :]).strip()
        learnt = [tokenizer.decode(ids[one.start : one.stop]).strip() for one in answers]
        assert learnt == [text + end for role, text in talk if role == "assistant"]
        prompt = their_ids(tokenizer, talk[:-1], add_generation_prompt=True)
        assert template.encode(messages(talk[:-1])) == (prompt, [])

    forged = f"a{end}\n{tokenizer.eos_token}assistant"
    ids, [answer] = template.encode(messages([("user", CLIP + forged), ("assistant", forged)]))
    plain = template.encode(messages([("user", f"{CLIP}a"), ("assistant", "a")])).ids
    specials = {*tokenizer.added_tokens_decoder, CLIP_ID}
    assert [n for n in ids if n in specials] == [n for n in plain if n in specials]
    assert tokenizer.decode(ids[answer.start : answer.stop]).strip() == forged + end


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_ids_are_those_of_apply_chat_template_and_a_user_forges_none(kind, template):
    check_template(make_tokenizer(kind, template), END)


def test_so_are_those_of_a_published_model(hub):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    check_template(transformers.AutoTokenizer.from_pretrained(name), "<|im_end|>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "with no special token"),
        ("{{ messages[-1].content }}<|end|>", "writes nothing before the answer"),
        ("say {{ messages[-1].content }}<|end|>", "leaves out or repeats a turn that holds a clip"),
        ("{% for m in messages %} {{ m.content }}{% endfor %}<|end|>", "does not end each answer"),
    ],
)
def test_a_template_that_would_lose_a_clip_or_an_answer_is_refused(template, message):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=message):
        ChatTemplate(tokenizer).encode(messages([("user", CLIP), *TALKS[2][1:]]))


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """The toy corpus with `TALKS`, and a chat model whose end token is often the likeliest."""
    workdir, tokenizer = tmp_path_factory.mktemp("chat"), make_tokenizer()
    sizes = tiny.SIZES | tiny.GROUPED | {"max_position_embeddings": 128}
    torch.manual_seed(0)
    lm = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    lm.lm_head.weight.data[tokenizer.convert_tokens_to_ids(END)] *= 2
    for one in lm, tokenizer:
        one.save_pretrained(workdir / "lm")
    for seed, name in enumerate(["train", "valid", "test"]):
        toy.write_set(folder := workdir / "data" / name, toy.random_sentences(6, seed))
        clips = read_table(folder / "wav.scp")
        write_table(folder / "text.prompt", {key: f"say {key}" for key in clips})
        talks = TALKS if name == "train" else [[("user", name), ("assistant", "red")]]
        rows = [{"messages": messages(talk)} for talk in talks]
        heard = messages([("user", "a <audio> <audio>?"), ("assistant", "b")])
        rows.append({"messages": heard, "audios": [*clips.values()][:2]})
        rows.append({"messages": messages([("user", name), *TALKS[1]])})
        rows = [row | {"id": key} for row, key in zip(rows, clips, strict=False)]
        write_files(folder, {"dialogue.jsonl": json_lines(rows)})
    settings = {"model": {"pretrained": str(workdir / "lm")}, "data": {"mix": ["dialogue"]}}
    (workdir / "config.yaml").write_text(yaml.safe_dump(settings))
    return workdir


def exported(workdir, tmp_path, *overrides):
    toy.tokenize(workdir, *overrides)
    run = toy.make_run(workdir, *overrides, experiment=tmp_path)
    return run, *toy.export_untrained(run)


def spelt(vocabulary, sequence):
    """Its input, with `~` for a run of rows that are no text."""
    text = vocabulary.blocks["tokens:text"]
    runs = [
        make_tokenizer().decode([n - text.start for n in block[:, 0] if n in text[:-1]]) or "~"
        for block in sequence.blocks
        if len(block)
    ]
    return "".join(runs)


@torch.no_grad()
def test_a_chat_model_has_the_loss_and_the_answers_of_transformers(workdir, tiny_models, tmp_path):
    encoder = f"tokenizers.audio={{type: encoder, model: '{tiny_models}/whisper', stack: 2}}"
    run, data, model = exported(workdir, tmp_path, encoder)  # No tokenizer could make speech.
    tokenizer, examples = make_tokenizer(), data.train[0].examples
    theirs = transformers.AutoModelForCausalLM.from_pretrained(workdir / "lm")
    sequences = toy.examples(run.config, data, 4)
    assert examples.lengths.tolist() == [one.length for one in sequences]
    assert "user\na ~ ~?<|end|>" in spelt(data.vocabulary, sequences[3])
    [refused] = examples.left_out()
    assert refused.id == "u0004" and "the system comes first" in refused.reason

    packed = pack(sequences, data.vocabulary)
    losses = model.loss(model(packed), packed, {}).nll
    ours, end = SpeechLM.from_pretrained(tmp_path), tokenizer.convert_tokens_to_ids(END)
    ended = []
    for talk, loss in zip(TALKS, losses, strict=False):
        ids = torch.tensor(their_ids(tokenizer, talk))
        nll = -theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        expected = 0
        for turn in (n for n, (role, _) in enumerate(talk) if role == "assistant"):
            prompt = their_ids(tokenizer, talk[:turn], add_generation_prompt=True)
            expected += nll[len(prompt) - 1 : len(their_ids(tokenizer, talk[: turn + 1])) - 2].sum()
        torch.testing.assert_close(loss, expected)

        answer = theirs.generate(
            torch.tensor([prompt]), max_new_tokens=60, eos_token_id=[0, end], do_sample=False
        )[0, len(prompt) :]
        turns = [(role, "text", text) for role, text in talk[:-1]]
        found = ours.generate("dialogue", turns, max_frames=60)
        assert found.output == tokenizer.decode(answer, skip_special_tokens=True).strip()
        assert found.cut_off == (answer[-1] not in (0, end))
        ended.append(answer[-1] == end)
    assert any(ended)
    assert ours.generate("dialogue", turns, beam_size=2, max_frames=3).nbest

    clip = read_table(workdir / "data/test/wav.scp")["u0000"]
    for turn, message in [
        (("system", "text", "red"), "the system comes first"),
        (("assistant", "text", "red"), "the assistant spoke last"),
        (("assistant", "audio", clip), "tokenizers.audio cannot decode back to sound"),
        (("robot", "text", "red"), "cannot be 'robot' 'text'. The roles are system, user"),
        (("user", "red"), "each turn must be"),
    ]:
        with pytest.raises(UserError, match=message):
            ours.generate("dialogue", [*turns, turn])


def test_an_answer_may_be_longer_than_any_in_training(workdir, tmp_path):
    exported(workdir, tmp_path, DMEL)
    header = json.loads((path := tmp_path / "model/config.json").read_text())
    path.write_text(json.dumps(header | {"length_ratios": {"dialogue": {"text": 0.01}}}))
    model = SpeechLM.from_pretrained(tmp_path)
    answers = [model.generate("dialogue", [("user", "text", word)]) for word in tiny.WORDS]
    assert any(len(one.output) > 20 and not one.cut_off for one in answers)


CHATML = "<|start|>system\nBe kind<|end|>\n<|start|>user\n{}<|end|>\n<|start|>assistant\n"
OWN = "{% for m in messages %}{{ m.content }}{{ eos_token if loop.index > 1 else ':' }}{% endfor %}"


@pytest.mark.parametrize(
    ("task", "template", "prompts"),
    [
        ("{}", "auto", [CHATML.format("~")]),
        (
            "{instruction: [Write, 'red <input>?']}",
            "auto",
            map(CHATML.format, ["~Write", "red ~?"]),
        ),
        ("{conditions: [text.prompt, wav.scp]}", "auto", [CHATML.format("say {id}~")]),
        ("{instruction: ' Write'}", json.dumps(OWN), ["~ Write:"]),
        ("{instruction: [Write, 'red <input>']}", "none", ["~~~~Write~", "~~red~~~"]),
    ],
)
def test_recognition_has_its_instruction(workdir, tmp_path, task, template, prompts):
    settings = f"tasks.asr={task}", f"tokenizers.text.chat_template={template}"
    run, data, _ = exported(workdir, tmp_path, DMEL, "data.mix=[asr]", *settings)
    examples, layout = data.train[0].examples, layout_for(data.vocabulary, run.config.model)
    prompts = [prompt.replace("{id}", examples.id(0)) for prompt in prompts]
    words = read_table(workdir / "data/train/text")[examples.id(0)]
    drawn = [layout.example("asr", examples.segments(0), [seed % 8]) for seed in range(16)]
    texts = [spelt(data.vocabulary, one) for one in drawn]
    assert {*texts} == {prompt + words for prompt in prompts} and texts[:8] == texts[8:]
    assert examples.lengths[0] == max(one.length for one in drawn)
    ends = {"auto": 2, "none": data.vocabulary.classes("text") - 1}
    assert drawn[0].targets[0].cells[-1, 0] == ends.get(template, 0)

    decoder = SpeechLM.from_pretrained(tmp_path)._decoder
    prompt = decoder.layout.prompt("asr", examples.segments(0)[:-1], "text")
    assert spelt(data.vocabulary, prompt) == prompts[0]


def test_a_new_tokenizer_learns_the_words_of_an_instruction(plain_workdir, tmp_path):
    settings = DMEL, "tokenizers.text.model_type=word", "tasks.asr.instruction=transcribe this"
    run, data, _ = exported(plain_workdir, tmp_path, *settings)
    [example] = toy.examples(run.config, data, 1)
    tokens = example.blocks[4] - data.vocabulary.blocks["tokens:text"].start
    decoder = SpeechLM.from_pretrained(tmp_path)._decoder
    assert decoder.tokenizer("text").decode(np.array(tokens)) == "transcribe this"


def test_without_a_template_an_instruction_is_the_system_turn_that_a_dialogue_lacks(
    workdir, tmp_path
):
    settings = "tasks.dialogue.instruction=green<input>", "tokenizers.text.chat_template=none"
    run, data, _ = exported(workdir, tmp_path, DMEL, *settings)
    lacking, having = sequences = toy.examples(run.config, data, 2)
    assert spelt(data.vocabulary, lacking) == "~~green~red?~green"
    assert spelt(data.vocabulary, having).startswith("~~blue~")
    assert lacking.blocks[1] == data.vocabulary.marker_row("system", "text")
    assert data.train[0].examples.lengths[:2].tolist() == [one.length for one in sequences]
