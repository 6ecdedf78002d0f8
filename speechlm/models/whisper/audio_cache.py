"""What the decoder attends to, of the windows that are being decoded."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from speechlm.models.whisper.network import WhisperNetwork
from speechlm.nn.attention import Attend
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.cpu.whisper import EncodedAudio
from speechlm.uploading import on_device


class ProjectedAudio:
    """Each layer's keys and values. `owners` tell which window each row of text attends to."""

    def __init__(self, model: WhisperNetwork, fixed_shapes: bool) -> None:
        self._device, self._cache = model.device, KeyValueCache(model.device, fixed_shapes)
        self._attentions = [layer.encoder_attn for layer in model.backbone.model.decoder.layers]

    def __len__(self) -> int:
        return len(self._cache.slots)

    def add(self, audio: Tensor, lengths: Sequence[int]) -> bool:
        """Returns whether its tensors were replaced."""
        is_replaced = self._cache.reserve(len(self) + len(lengths), max(lengths))
        store = self._cache.store(lengths)
        for one in self._attentions:
            key, value = one.k_proj(audio[0]), one.v_proj(audio[0])
            store(one, *(rows.unflatten(1, (one.num_heads, -1)) for rows in (key, value)))
        return is_replaced

    def select(self, windows: np.ndarray) -> None:
        self._cache.select(windows)

    def attention(self, owners: np.ndarray) -> Attend:
        """For the windows that were added last."""
        plan = self._cache.plan_read(owners, first := int(owners[0]))
        askers, cells, visible = (on_device(array, self._device) for array in plan)
        return self._cache.read(askers, cells, visible, first)

    def plan(self, owners: np.ndarray, rows: int) -> list[np.ndarray]:
        """For `read`, in a step whose rows may be padded to that many."""
        askers, cells, visible = self._cache.plan_read(owners)
        return [askers, np.resize(cells, rows), visible]

    def read(self, askers: Tensor, cells: Tensor, visible: Tensor) -> Attend:
        return self._cache.read(askers, cells, visible)


def audio_cache(model: WhisperNetwork, fixed_shapes: bool) -> ProjectedAudio | EncodedAudio:
    """oneDNN would compile its kernels anew for the length of each trimmed window."""
    attentions = [layer.encoder_attn for layer in model.backbone.model.decoder.layers]
    is_whole = not model.config.whisper.trim
    if model.uses_onednn and is_whole and all(map(EncodedAudio.supports, attentions)):
        return EncodedAudio(attentions[0].num_heads)
    return ProjectedAudio(model, fixed_shapes)
