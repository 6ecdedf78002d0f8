"""Turn text into a WAV file."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.model.folder import ModelFolder


def main() -> None:
    parser = Parser("speak", __doc__)
    parser.add_argument("model", type=Path, help="exp/<tag>/model, or stage 9's archive")
    parser.add_argument("text")
    parser.add_argument("--output", type=Path, required=True, metavar="F.wav")
    voice = parser.add_mutually_exclusive_group()
    voice.add_argument("--speaker", help="a speaker of the training data (default: the first)")
    voice.add_argument("--prompt", metavar="F.wav", help="a recording of the voice to use")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse()
    ModelFolder.open(arguments.model)  # A wrong path fails before torch is loaded.

    from speechlm import SpeechLM

    speech = SpeechLM.from_pretrained(arguments.model).speak(
        arguments.text, speaker=arguments.speaker, prompt=arguments.prompt, seed=arguments.seed
    )
    speech.save(arguments.output)
    print(arguments.output)


if __name__ == "__main__":
    run(main)
