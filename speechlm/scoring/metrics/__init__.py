"""One file for each metric or kin of metrics. docs/scoring.md tells how to add one."""

from speechlm.scoring.metrics.base import Metric
from speechlm.scoring.metrics.speech import SpeechMetric
from speechlm.scoring.metrics.text import TextMetric

__all__ = ["Metric", "SpeechMetric", "TextMetric"]
