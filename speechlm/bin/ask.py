"""Ask a question about each audio file, and print its path, a tab and the answer."""

import logging
from os.path import isfile
from typing import Any

from speechlm.bin.cli import Parser, at_least, run
from speechlm.errors import UserError
from speechlm.models.folder import check_named

logger = logging.getLogger("speechlm.ask")


def main() -> int:
    parser = Parser("ask", __doc__)
    parser.add_model_options("exp/<tag>/model or its archive, trained on conversations")
    parser.add_argument("question")
    parser.add_argument("audio", nargs="*", help="with none, the answer alone is printed")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", type=at_least(1), help="cut each answer off there")
    arguments = parser.parse()
    if not arguments.audio and isfile(arguments.question):
        parser.error(f"{arguments.question} is a file. Put the question before it.")
    check_named(arguments.model)
    options = {"max_frames": arguments.max_tokens} if arguments.max_tokens else {}

    def messages(*paths: str) -> list[dict[str, Any]]:
        content = [{"type": "audio", "audio": path} for path in paths]
        content.append({"type": "text", "text": arguments.question})
        system = [{"role": "system", "content": arguments.system}] if arguments.system else []
        return [*system, {"role": "user", "content": content}]

    from speechlm.api import SpeechLM

    model, status = SpeechLM.from_pretrained(arguments.model, precision=arguments.precision), 0
    if not arguments.audio:
        print(model.chat(messages(), **options))
    answers = model.chat_each(map(messages, arguments.audio), **options)
    for path, answer in zip(arguments.audio, answers, strict=True):
        if isinstance(answer, UserError):
            logger.error(f"{path}: {answer}")
            answer, status = "", 2
        print(f"{path}\t{' '.join(answer.split())}", flush=True)
    return status


if __name__ == "__main__":
    run(main)
