"""Where a pipeline cuts a model's layers."""

from itertools import pairwise

from speechlm.errors import UserError


def cut_layers(layers: int, stages: int) -> list[range]:
    if stages > layers:
        raise UserError(
            f"train.pipeline_stages is {stages}, but the model has {layers} layer(s) and each "
            f"stage needs one. Set it to {layers} or less."
        )
    bounds = (layers * stage // stages for stage in range(stages + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]
