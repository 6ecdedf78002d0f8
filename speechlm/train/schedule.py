"""A run's length, rate and validations, also through the times that it was extended."""

from dataclasses import replace

from speechlm.config.train import TrainConfig, before_extension
from speechlm.train import optimization


class Schedule:
    """It follows from the config alone, so a resumed run and a repeated one have the same."""

    def __init__(self, config: TrainConfig, steps_per_epoch: int) -> None:
        self.last_step = first_plan = optimization.planned_steps(config, steps_per_epoch)
        self._earlier: Schedule | None = None
        self.extended_at: int | None = None
        if config.extensions:
            self._earlier = Schedule(before_extension(config, -1), steps_per_epoch)
            self.extended_at = config.extensions[-1].step
        if trained := [number for number, one in enumerate(config.extensions) if one.step]:
            began_as = before_extension(config, trained[0])
            first_plan = optimization.planned_steps(began_as, steps_per_epoch)
        self._as_written = config
        # What follows from the length stays as the run began with it.
        self._valid_every = optimization.valid_interval(config, first_plan)
        self._warmup = optimization.warmup_steps(config, first_plan)
        self._config = replace(config, warmup_steps=self._warmup)

    def rate(self, step: int) -> float:
        """An extension takes it to the longer run's over as many steps as the warm-up had."""
        if self._earlier is None or not self.extended_at:
            return self._planned(step)
        if step <= self.extended_at:
            return self._earlier.rate(step)
        left_at, since = self._earlier.rate(self.extended_at), step - self.extended_at
        if since >= self._warmup or left_at == self._planned(self.extended_at):
            return self._planned(step)
        return left_at + (self._planned(step) - left_at) * since / self._warmup

    def validates(self, step: int) -> bool:
        """Apart from the last step. An earlier end counts if the rate had decayed towards it."""
        earlier = self._earlier
        if earlier is None or self.extended_at is None or step > self.extended_at:
            return step % self._valid_every == 0
        is_decayed_end = 0 < step == earlier.last_step and self.rate(step) != self._planned(step)
        return is_decayed_end or earlier.validates(step)

    def describe_extension(self) -> str:
        """What the latest one does to the rate."""
        assert self._earlier is not None and self.extended_at is not None
        start, end = self.extended_at, self.last_step
        text = f"training goes on from step {start} to {end}"
        if self._earlier.last_step not in (start, end):
            text += f", in place of {self._earlier.last_step}"
        # Rates only fall short of a longer run's, and most just before an extension.
        reached = (one.step for one in self._config.extensions if one.step)
        if all(self.rate(step) == self._planned(step) for step in reached):
            text += ". The rate is that of a run that was this long from the start"
        else:
            joins = min(end, start + max(1, self._warmup))
            text += (
                f". The rate had decayed, so this will not equal a run that was so long from the "
                f"start. It goes from {self.rate(max(1, start)):.2e} to {self.rate(joins):.2e} at "
                f"step {joins}, and then follows that run's {self._config.schedule} schedule"
            )
        if (theirs := optimization.warmup_steps(self._as_written, end)) != self._warmup:
            text += f", with the {self._warmup} steps of warm-up that it began with, not {theirs}"
        return f"{text}. The experiment records this in train.extensions."

    def _planned(self, step: int) -> float:
        return optimization.learning_rate(self._config, step, self.last_step)
