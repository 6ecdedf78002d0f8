"""All that the rest of speechlm asks of a family of models.

A family is a package under models/, or a plug-in, that registers a subclass of `Family`. Every
process that reads a config imports it, so it imports torch only inside its methods.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from speechlm import config as settings
from speechlm.config.schema import BadSetting
from speechlm.errors import UserError
from speechlm.registry import FAMILIES, Registered
from speechlm.sequence.builder import Segment
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import Part, Task
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

if TYPE_CHECKING:
    from torch import Tensor

    from speechlm.data.examples import ExampleSet
    from speechlm.models.decoder import Decoder
    from speechlm.models.folder import ModelFolder
    from speechlm.nn.network import Network

FINE_TUNING_EPOCHS = 3

# From a model and a batch of examples to a value for each.
Predict = Callable[["Network", list[list[Segment]]], list[str]]


class OptionalTables(Protocol):
    """Stage 5's view of the tables that a set may or may not have. Values are by utterance."""

    def read(self, name: str) -> dict[str, str] | None:
        """None if the set lacks the table, or the experiment began without it."""

    def predict(self, name: str, predict: Predict, positions: int) -> dict[str, str]:
        """The table as the starting model fills it in. An example takes so many `positions`."""


class Family(Registered):
    """A subclass must give `layout_class`, `network_class` and `decoder_class`.

    `speechlm.config.model.family_of(config.model)` makes one, and it holds nothing but that config.
    """

    registry = FAMILIES
    Config: ClassVar[Any] = settings.ModelConfig
    """The `model:` section: a subclass of `ModelConfig`."""
    layout_class: ClassVar[type[Layout]]
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    """The class of transformers that loads `model.pretrained`."""
    published_tasks: ClassVar[tuple[str, ...]] = ()
    """The tasks that its published models do without any training."""
    default_tasks: ClassVar[dict[str, dict[str, Any]]] = {}
    """Its own defaults for keys of the built-in tasks."""
    optional_tables: tuple[str, ...] = ()
    """Tables that it reads wherever a set has them, though no task names them."""
    measures: ClassVar[tuple[str, ...]] = ()
    """The tables that its decoder can make from references, as a metric's `needs` names them."""

    def __init__(self, config: Any) -> None:
        self.config = config

    # Its three parts.

    def layout(self, vocabulary: Vocabulary) -> Layout:
        return self.layout_class(vocabulary, self.config)

    def network_class(self) -> "type[Network]":
        raise NotImplementedError

    def decoder_class(self) -> "type[Decoder]":
        raise NotImplementedError

    # Reading a config.

    @classmethod
    def is_default_for(cls, hf_config: dict[str, Any]) -> bool:
        """Whether a published model with this config.json needs no `model.family` beside it."""
        return False

    @classmethod
    def can_load(cls, hf_config: Any) -> bool:
        """Whether `model.pretrained` may be a model with this config of transformers."""
        import transformers

        is_known = type(hf_config) in getattr(transformers, cls.auto_class)._model_mapping
        # transformers would load BART's decoder alone as a causal LM.
        return is_known and not hf_config.is_encoder_decoder

    @classmethod
    def default_tokenizers(cls, pretrained: str) -> dict[str, Any]:
        """The settings of those that a published model brings along."""
        return {"text": {"type": "pretrained", "model": pretrained}}

    @classmethod
    def default_training(cls, model: dict[str, Any], train: dict[str, Any]) -> dict[str, Any]:
        """Its own defaults for `train:`, given these two sections as written, and unchecked."""
        return {}

    def tokenizer_settings(self) -> dict[str, Any]:
        """What follows from the `model:` section, for each tokenizer that has such a setting."""
        return {}

    def check_config(self, config: settings.Config) -> None:
        """Raises `BadSetting` if another section does not fit the model."""

    def task_parts(self, parts: tuple[Part, ...], metrics: Sequence[str]) -> tuple[Part, ...]:
        """A task's parts, with any that the model adds. Raises `UserError` if it cannot do it."""
        return parts

    # Data.

    def can_omit(self, part: Part) -> bool:
        """Whether the model finds this part out by itself where a set lacks its table."""
        return False

    def check_table(self, part: Part, table: Path, source: Path) -> None:
        """Stage 2's check of a table to be trained on. `source` is the user's file, for errors."""

    def context_length(self, native: TokenSpace | None) -> int:
        """In positions. `native` is the pretrained model's own tokenizer, which knows its limit."""
        limit = native.max_frames if native else None
        return min(self.config.max_length, limit or self.config.max_length)

    def completed(
        self, examples: "ExampleSet", vocabulary: Vocabulary, tables: OptionalTables
    ) -> "ExampleSet":
        """The examples to train or validate on, with what its `optional_tables` add to them."""
        return examples

    def for_training(self, examples: "ExampleSet", vocabulary: Vocabulary) -> "ExampleSet":
        """The `completed` examples of a training set, with what validation is not to see."""
        return examples

    # The loss.

    def penalty(self, logits: "Tensor") -> "Tensor | None":
        """From (rows, streams, classes) logits, (rows, streams) to add to each target's loss.

        It is weighted and averaged as the cross-entropy is, and is given only some of the rows at a
        time. Validation leaves it out.
        """
        return None

    def auxiliary_metrics(self, main_loss: float, loss: float, accuracy: float) -> dict[str, float]:
        """What is logged of a second loss, from its mean and accuracy and the first one's mean."""
        return {}

    # Export and decoding.

    def finish_export(self, folder: "ModelFolder") -> None:
        """Adds to a written export what other libraries need to read it."""

    def convert(self, folder: "ModelFolder", runtime: str, directory: Path) -> None:
        """`speechlm export`: fills an empty `directory` with what another runtime loads."""
        able = (
            "a Whisper, an audio LLM or a causal LM" if runtime == "transformers" else "a Whisper"
        )
        raise UserError(f"{runtime} runs only {able}, and this model is a {self.name}.")

    def unused_search_settings(
        self, config: settings.Config, task: Task, modality: str
    ) -> dict[str, str]:
        """The keys of a search that its decoder ignores for this task, with why."""
        return {}

    def uses_seed(self, search: settings.SearchConfig) -> bool:
        """Whether `decode.seed` has a say in what stage 7 writes."""
        return search.temperature > 0


class PretrainedFamily(Family):
    """Its models are published ones, which are fine-tuned as they are, with no new parts."""

    @classmethod
    def default_training(cls, model: dict[str, Any], train: dict[str, Any]) -> dict[str, Any]:
        epochs = FINE_TUNING_EPOCHS if train.get("max_steps") is None else None
        return {"new_lr": None, "max_epochs": epochs}

    def check_config(self, config: settings.Config) -> None:
        if self.config.pretrained is None:
            raise BadSetting(("model", "family"), f"is {self.name}; name a model in `pretrained`.")
        if config.native_tokenizer is None:
            raise BadSetting(
                ("tokenizers", "text"),
                f"must be that of {self.config.pretrained}; remove it to get that one.",
            )
