"""audit.html: the most doubtful transcripts, each with its audio."""

from collections.abc import Sequence
from typing import NamedTuple

from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir.tables import Rejection
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.report.examples import Clips, Example
from speechlm.scoring.report.page import environment
from speechlm.scoring.text_pairs import TextPairs

WORST_UTTERANCES = 50
SAMPLE_RATE = 16_000
# Enough for them all, each as long as a clip may be.
AUDIO_BUDGET_BYTES = 45_000_000


class Suspect(NamedTuple):
    id: str
    score: float
    reason: str
    transcript: str
    hypothesis: str
    audio: AudioSource


def render_audit(
    title: str, worst: Sequence[Suspect], judged: int, unjudged: Sequence[Rejection]
) -> str:
    ids, clips = [one.id for one in worst], Clips(AUDIO_BUDGET_BYTES)
    texts = (one.transcript for one in worst), (one.hypothesis for one in worst)
    alignments = TextPairs.normalized(ids, *texts, "basic").alignments("units")
    audio = load_validated(((one.id, one.audio) for one in worst), SAMPLE_RATE)
    examples = [
        Example(
            one.id,
            [("Transcript", one.transcript), (f"Doubt {one.score:.2f}", one.reason)],
            {"Audio": clips.embed(samples, SAMPLE_RATE)},
            alignment.pairs(),
        )
        for one, alignment, (_, samples) in zip(worst, alignments, audio, strict=True)
    ]
    template = environment(Redactor({})).get_template("audit.html.j2")
    return template.render(title=title, examples=examples, judged=judged, unjudged=unjudged)
