"""The keys of a validation that `train.best_metric` can name."""

from speechlm.registry import METRICS

# What a validation counts of the reference's tokens, without decoding.
TOKEN_FIGURES = "loss", "accuracy", "perplexity", "examples", "tokens"


def decoded_figures() -> dict[str, str]:
    """By the last part of its key in metrics.jsonl, the name of each metric of stage 8."""
    return {
        f"decoded_{figure}" if figure in TOKEN_FIGURES else figure: name
        for name, kind in METRICS.items()
        for figure in (name, kind.key())
    }
