"""The page: what the model can do, in words, and the controls to try it."""

from typing import TYPE_CHECKING

import jinja2

from speechlm.languages import language_name

if TYPE_CHECKING:
    from speechlm import SpeechLM

SERVED = {
    "asr": "write down speech",
    "tts": "speak text",
    "tts_prompt": "speak in the voice of a recording",
}
OTHERS = {
    "st": "translate speech",
    "st_transcript": "translate speech",
    "mt": "translate text",
    "mlm": "fill gaps in text",
    "textlm": "continue text",
    "audiolm": "continue speech",
    "se": "clean up noisy speech",
    "vc": "change a recording's voice",
    "dialogue": "hold a dialogue",
}


def render_page(
    model: "SpeechLM | None" = None, name: str = "", max_upload_mb: int = 0, max_minutes: int = 0
) -> str:
    """Without a model, the page only asks for the key."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("speechlm.serve"), autoescape=True)
    environment.filters |= {"in_words": _in_words, "duration": _duration}
    template = environment.get_template("page.html.j2")
    if model is None:
        return template.render()
    served = dict.fromkeys(model.chat_tasks[:1], "answer questions") | SERVED
    others = (
        OTHERS.get(task, f"do the task “{task}”") for task in model.tasks if task not in served
    )
    return template.render(
        model=model,
        name=name,
        served=[words for task, words in served.items() if task in model.tasks],
        others=list(dict.fromkeys(others)),
        languages=sorted((language_name(code), code) for code in model.languages),
        max_seconds=60 * max_minutes,
        max_upload_mb=max_upload_mb,
    )


def _in_words(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _duration(seconds: float) -> str:
    """Rounded down, since it is a limit."""
    if seconds >= 120:
        return f"{seconds // 60:.0f} minutes"
    return f"{int(seconds) if seconds >= 10 else int(seconds * 10) / 10:g} s"
