"""Turn text into a WAV, FLAC, MP3 or Opus file."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.formats.audio.encoding import encoding_of
from speechlm.models.folder import ModelFolder


def check_output(output: Path, inputs: list[Path | None]) -> None:
    encoding_of(output)
    if not output.exists():
        return
    if not output.is_file():
        raise UserError(f"--output {output} is no plain file. Name one, such as said.wav.")
    if any(path and path.exists() and output.samefile(path) for path in inputs):
        raise UserError(f"--output {output} would replace an input. Name another file.")


def main() -> None:
    parser = Parser("speak", __doc__)
    parser.add_model_options("exp/<tag>/model, or stage 9's archive")
    parser.add_argument("text")
    parser.add_argument("--output", type=Path, required=True, metavar="F.wav")
    voice = parser.add_mutually_exclusive_group()
    voice.add_argument("--speaker", help="a speaker of the training data (default: the first)")
    voice.add_argument(
        "--prompt", type=Path, metavar="F.wav", help="a recording of the voice to use"
    )
    parser.add_argument("--seed", type=int)
    arguments = parser.parse()
    model = Path(arguments.model)
    folder = ModelFolder.open(model)  # A wrong path fails before torch is loaded.
    check_output(arguments.output, [model, arguments.prompt, *folder.directory.rglob("*")])

    from speechlm import SpeechLM

    speech = SpeechLM.from_pretrained(model, precision=arguments.precision).speak(
        arguments.text, speaker=arguments.speaker, prompt=arguments.prompt, seed=arguments.seed
    )
    speech.save(arguments.output)
    print(arguments.output)


if __name__ == "__main__":
    run(main)
