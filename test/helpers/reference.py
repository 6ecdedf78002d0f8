"""The model and its training in plain torch: one example at a time, stock attention, no engine."""

import copy
import math

import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu, softplus
from transformers import LlamaModel

from speechlm.data.plan import StepPlan
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.sequence.builder import build_example


class PlainModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.backbone.config)
        config._attn_implementation = "eager"
        self.backbone = LlamaModel(config)
        self.backbone.embed_tokens = None
        self.backbone.load_state_dict(model.backbone.state_dict())
        self.table = torch.nn.Parameter(model.embedding.weight.detach().clone())
        self.heads = torch.nn.ParameterDict(
            {name: head.weight.detach().clone() for name, head in model.heads.items()}
        )
        self.depths, self.vocabulary = copy.deepcopy(model.depths), model.vocabulary
        self.voices = copy.deepcopy(model.voices)

    def hidden(self, blocks):
        rows = [
            (self.table[block] * (block != 0)[..., None]).sum(1) / math.sqrt(block.shape[1])
            for block in map(torch.as_tensor, blocks)
        ]
        return self.backbone(inputs_embeds=torch.cat(rows)[None]).last_hidden_state[0]

    def deep_logits(self, name, hidden, cells):
        """A stream at a time, from the frame's earlier tokens alone, with torch's attention."""
        depth, ids = self.depths[f"{name}_head"], self.vocabulary.rows(name, cells)
        heads = self.heads[f"{name}_head"].chunk(cells.shape[1])
        inputs, logits = [depth.from_backbone(hidden)], []
        for stream, head in enumerate(heads):
            x = torch.stack(inputs, dim=1) + depth.places[: stream + 1]
            for layer in depth.layers:
                parts = layer.attention_in(layer.attention_norm(x)).chunk(3, dim=-1)
                parts = [one.unflatten(2, (-1, 32)).transpose(1, 2) for one in parts]
                attended = scaled_dot_product_attention(*parts, is_causal=True)
                x = x + layer.attention_out(attended.transpose(1, 2).flatten(2))
                x = x + layer.feed_forward_out(
                    silu(layer.feed_forward_in(layer.feed_forward_norm(x)))
                )
            logits.append(depth.norm(x[:, -1]) @ head.T)
            known = self.table[ids[:, : stream + 1]].sum(dim=1)
            inputs.append(inputs[0] + depth.from_tokens(depth.token_norm(known)))
        return torch.stack(logits, dim=1)

    def copied(self, name, hidden, voice):
        """The new hidden states and the copied levels, a head at a time."""
        module, space = self.voices[f"{name}_head"], self.vocabulary.spaces[name]
        frames = torch.zeros(1, space.channels) if voice is None else 6 * torch.tensor(voice)
        pairs = zip(
            module.queries(hidden).chunk(4, 1), module.keys(frames).chunk(4, 1), strict=True
        )
        found = [(q @ k.T / math.sqrt(space.channels)).softmax(1) @ frames for q, k in pairs]
        hidden = hidden + module.found(torch.cat(found, 1))
        hidden = hidden + module.feed_forward(hidden)
        gates = module.gates(hidden).sigmoid().chunk(4, 1)
        levels = sum(gate * one for gate, one in zip(gates, found, strict=True))
        return hidden, torch.cat([levels] * (space.streams // space.channels), 1)[..., None]

    def logits(self, name, hidden, cells=None, voice=None):
        copied = 0
        if f"{name}_head" in self.voices:
            hidden, copied = self.copied(name, hidden, voice)
        if f"{name}_head" in self.depths:
            return self.deep_logits(name, hidden, cells)
        scores = hidden @ self.heads[f"{name}_head"].T
        scores = scores.view(len(hidden), self.vocabulary.spaces[name].streams, -1)
        if not self.vocabulary.has_level_head(name):
            return scores
        mean, sharpness, end = scores.split(1, dim=-1)
        mean = mean + copied
        bell = torch.distributions.Normal(mean, 1 / softplus(sharpness + 0.5))
        levels = torch.linspace(-3, 3, self.vocabulary.spaces[name].codebook_size)
        return torch.cat([bell.log_prob(levels) - bell.log_prob(mean), end - 5], dim=-1)

    def loss(self, sequence, stream_weights=None, smoothing=0.0, z_loss_weight=0.0):
        """The summed loss and the summed weight."""
        hidden, total, weight = self.hidden(sequence.blocks), 0, 0
        for name, first, cells, _ in sequence.targets:
            logits = self.logits(name, hidden[first : first + len(cells)], cells, sequence.voice)
            for stream, labels in enumerate(torch.as_tensor(cells).T):
                share = (stream_weights or {}).get(name, [1] * cells.shape[1])[stream]
                options = {"ignore_index": -1, "reduction": "sum", "label_smoothing": smoothing}
                total = total + share * cross_entropy(logits[:, stream], labels, **options)
                normalisers = logits[:, stream][labels >= 0].exp().sum(1).log()
                total = total + share * z_loss_weight * (normalisers**2).sum()
                weight += share * int((labels >= 0).sum())
        return total, weight


def mean_loss(model, datasets, examples, stream_weights, smoothing=0.0, z_loss_weight=0.0):
    total = weight = 0
    for number, index in examples:
        dataset = datasets[number]
        segments = dataset.examples.segments(index)
        sequence = build_example(model.vocabulary, dataset.examples.task.name, segments)
        loss, tokens = model.loss(sequence, stream_weights, smoothing, z_loss_weight)
        total, weight = total + dataset.loss_weight * loss, weight + dataset.loss_weight * tokens
    return total / weight


def train_plainly(config, data, z_loss_weight=0.0):
    """The trained model, and each step's loss and gradient norm."""
    settings = config.train
    torch.manual_seed(config.seed)
    model = PlainModel(MultiStreamLM(config.model, data.vocabulary, data.code_vectors))
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    others = [p for name, p in model.named_parameters() if "norm" not in name]
    optimizer = torch.optim.AdamW(
        [{"params": others}, {"params": norms, "weight_decay": 0}],
        betas=settings.betas,
        weight_decay=settings.weight_decay,
    )
    lengths, weights = zip(*[(d.examples.lengths, d.weight) for d in data.train], strict=True)
    plan = StepPlan(lengths, weights, settings.tokens_per_step, config.seed)
    history = []
    for step in range(1, settings.max_steps + 1):
        epoch, number = divmod(step - 1, plan.steps_per_epoch)
        chosen = plan.epoch(epoch + 1, shuffle=True).step(number)
        examples = zip(chosen.datasets, chosen.indices, strict=True)
        loss = mean_loss(
            model,
            data.train,
            examples,
            settings.stream_weights,
            settings.label_smoothing,
            z_loss_weight,
        )
        # Zeros, not None: a head without targets in this step still decays.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        done = (step - settings.warmup_steps) / (settings.max_steps - settings.warmup_steps)
        share = 0.02 + 0.98 * math.cos(math.pi * done / 2) ** 2
        for group in optimizer.param_groups:
            group["lr"] = settings.lr * (share if done > 0 else step / settings.warmup_steps)
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return model, history
