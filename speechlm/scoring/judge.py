"""An independent Whisper model that says what it hears in generated speech."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.utils import logging as transformers_logging

from speechlm.errors import UserError
from speechlm.languages import known_code
from speechlm.nn.cpu.linear import use_cpu_linear
from speechlm.scoring.normalizers import load_normalizer
from speechlm.threads import fit_threads
from speechlm.tokenizers.pretrained import compute_device

SAMPLE_RATE = 16_000


def _spellings(phrase: str, language: str) -> list[str]:
    """The ways in which Whisper writes a phrase: " seven", " Seven.", " 7!" and so on."""
    forms = {phrase, phrase.lower(), phrase.capitalize()}
    if language == "en":
        # The normaliser writes every number in figures except a lone "one".
        figures = load_normalizer("whisper_english")(phrase).strip()
        forms.add("1" if figures == "one" else figures or phrase)
    return sorted({f" {form}{end}" for form in forms for end in ("", ".", "!")})


class _Tree(NamedTuple):
    inputs: dict[str, torch.Tensor]
    steps: np.ndarray
    """Rows of spellings, nodes, and the token that must follow each node."""
    first_spellings: list[int]
    """Of each choice."""


class Judge:
    """Transcribes clips or, given `choices`, picks the likeliest of those phrases for each."""

    def __init__(self, model: str, language: str = "en", choices: Sequence[str] = ()) -> None:
        self._device = compute_device()
        self._load(model)
        generation = self._model.generation_config
        self._is_multilingual = getattr(generation, "is_multilingual", True)
        tokens = generation.lang_to_id if self._is_multilingual else ["en"]
        self.languages = {token.strip("<|>") for token in tokens}
        try:
            self._language = known_code(language, self.languages)
        except UserError as error:
            raise UserError(f"{model} cannot judge in score.judge_language: {error}") from None
        self._choices = list(choices)
        self._trees: dict[str, _Tree] = {}
        # Tasks of one experiment share their real and resynthesised clips.
        self._heard: dict[tuple[bytes, str, bool], str] = {}

    def _options(self, language: str) -> dict[str, str]:
        return {"language": language, "task": "transcribe"} if self._is_multilingual else {}

    def _load(self, model: str) -> None:
        transformers_logging.disable_progress_bar()
        transformers_logging.set_verbosity_error()
        try:
            if (kind := AutoConfig.from_pretrained(model).model_type) != "whisper":
                raise ValueError(f"it is a {kind} model")
            self._processor = WhisperProcessor.from_pretrained(model)
            loaded = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UserError(
                f"cannot load the judge {model}: {cause}. Set score.judge to the hub name or "
                "folder of a Whisper model, or to null to skip intelligibility."
            ) from error
        self._model = loaded.to(self._device).eval()
        use_cpu_linear(self._model)

    def _pack_choices(self, language: str) -> _Tree:
        """Lay every spelling of every choice, as a prefix tree, in one decoder row.

        With a row for each, the decoder would project the 1,500 encoder frames once a spelling,
        which costs several times as much as the encoder itself.
        """
        tokenizer = self._processor.tokenizer
        tokenizer.set_prefix_tokens(**self._options(language), predict_timestamps=False)
        prompt = tokenizer.prefix_tokens
        nodes: dict[tuple[int, ...], int] = {}
        steps = []
        spellings = 0
        first_spellings = []
        for phrase in self._choices:
            first_spellings.append(spellings)
            for spelling in _spellings(phrase, language):
                text = tokenizer.encode(spelling, add_special_tokens=False)
                tokens = (*prompt, *text, tokenizer.eos_token_id)
                for length in range(1, len(tokens)):
                    node = nodes.setdefault(tokens[:length], len(nodes))
                    if length >= len(prompt):
                        steps.append((spellings, node, tokens[length]))
                spellings += 1
        mask = torch.full((len(nodes), len(nodes)), torch.finfo(torch.float32).min)
        for prefix, node in nodes.items():
            mask[node, [nodes[prefix[: end + 1]] for end in range(len(prefix))]] = 0
        tree = {
            "decoder_input_ids": torch.tensor([[prefix[-1] for prefix in nodes]]),
            "decoder_position_ids": torch.tensor([[len(prefix) - 1 for prefix in nodes]]),
            "decoder_attention_mask": mask[None, None],
        }
        inputs = {name: tensor.to(self._device) for name, tensor in tree.items()}
        return _Tree(inputs, np.array(steps).T, first_spellings)

    def hear(
        self, clips: Iterable[np.ndarray], language: str | None = None, *, freely: bool = False
    ) -> list[str]:
        """What each mono 16 kHz clip says. An empty or all-zero clip says nothing."""
        language, choose = language or self._language, bool(self._choices) and not freely
        heard = []
        for clip in clips:
            fit_threads()
            samples = np.ascontiguousarray(clip, dtype=np.float32)
            key = hashlib.sha256(samples.tobytes()).digest(), language, choose
            if key not in self._heard:
                listen = self._choose if choose else self._transcribe
                self._heard[key] = listen(samples, language) if samples.any() else ""
            heard.append(self._heard[key])
        return heard

    @torch.inference_mode()
    def identify(self, clips: Iterable[np.ndarray]) -> str:
        """The language of as many of the clips as fill one window."""
        if not self._is_multilingual:
            return "en"
        samples = np.zeros(0, np.float32)
        for clip in clips:
            samples = np.concatenate([samples, clip])
            if len(samples) >= self._processor.feature_extractor.n_samples:
                break
        token = self._model.detect_language(self._features(samples)).item()
        return self._processor.tokenizer.convert_ids_to_tokens(token).strip("<|>")

    def _features(self, samples: np.ndarray) -> torch.Tensor:
        inputs = self._processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return inputs.input_features.to(self._device)

    def _choose(self, samples: np.ndarray, language: str) -> str:
        return self._choices[self._log_likelihoods(samples, language).argmax()]

    @torch.inference_mode()
    def _log_likelihoods(self, samples: np.ndarray, language: str = "en") -> np.ndarray:
        """Of each choice, summed over its spellings."""
        if language not in self._trees:
            self._trees[language] = self._pack_choices(language)
        tree = self._trees[language]
        output = self._model(self._features(samples), **tree.inputs, use_cache=False)
        spellings, nodes, tokens = tree.steps
        log_probabilities = output.logits[0].log_softmax(dim=-1)[nodes, tokens].cpu().numpy()
        by_spelling = np.bincount(spellings, weights=log_probabilities)
        return np.logaddexp.reduceat(by_spelling, tree.first_spellings)

    @torch.inference_mode()
    def _transcribe(self, samples: np.ndarray, language: str) -> str:
        # Past its 30 s window Whisper moves along the clip by its own timestamps.
        is_long = len(samples) > self._processor.feature_extractor.n_samples
        inputs = self._processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if is_long else "max_length",
        )
        # Babble sends Whisper into loops; no speech holds 15 tokens a second.
        limit = min(10 + 15 * len(samples) // SAMPLE_RATE, 220)
        tokens = self._model.generate(
            **inputs.to(self._device),
            **self._options(language),
            return_timestamps=is_long,
            max_new_tokens=limit,
        )
        return self._processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()
