from support import REPO
from transformers import AutoTokenizer

from speechlm.config.yaml_files import read_yaml
from speechlm.tokenizers.common.chat_template import CLIP, CLIP_ID, ChatTemplate


def test_slam_asr_has_the_sequence_of_its_authors_code(hub):
    config, _ = read_yaml(REPO / "egs/librispeech/conf/slam_asr.yaml")
    tokenizer = AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokenizer.chat_template = config["tokenizers"]["text"]["chat_template"]
    turns = [{"role": "user", "content": CLIP}, {"role": "assistant", "content": "he hoped"}]
    ids, [answer] = ChatTemplate(tokenizer).encode(turns)
    # The first space is the one that Vicuna's tokenizer puts before any text.
    prompt = tokenizer.encode(" USER: Transcribe speech to text. \n ASSISTANT:")
    assert ids[: answer.start] == [CLIP_ID, tokenizer.bos_token_id, *prompt]
    assert ids[answer.start :] == [*tokenizer.encode("he hoped"), tokenizer.eos_token_id]
    assert answer.stop == len(ids)
