"""Which rank runs which layers, on which share of the data."""

from typing import NamedTuple

from speechlm.errors import UserError


class Place(NamedTuple):
    stage: int
    stages: int
    data_rank: int
    data_ranks: int

    @property
    def scores(self) -> bool:
        """Whether the logits, and so the loss, are computed here."""
        return self.stage == self.stages - 1


def check_ranks(ranks: int, stages: int) -> None:
    if ranks % stages:
        raise UserError(
            f"train.pipeline_stages is {stages}, which does not divide the {ranks} rank(s) of this "
            f"run. Start a multiple of {stages} with --ngpu or --nproc, or change that setting."
        )
