"""The same models in PyTorch, with sparse embeddings under ``SparseAdam``."""

import itertools
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import clicks, hash_grid, sasrec
from benchmarks.models import transe as transe_problem
from examples import transe


def table(height, width, deviation=None):
    layer = nn.Embedding(height, width, sparse=True)
    nn.init.normal_(layer.weight, std=deviation or width**-0.5)
    return layer


class Block(nn.Module):
    def __init__(self, width=sasrec.WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, sasrec.HEADS, batch_first=True)
        layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x, mask):
        y = self.norm(x)
        x = x + self.attention(y, y, y, attn_mask=mask, need_weights=False, is_causal=True)[0]
        return x + self.mlp(x)


class SASRec(nn.Module):
    clips = True

    def __init__(self):
        super().__init__()
        self.items = table(sasrec.ITEMS, sasrec.WIDTH)
        self.positions = nn.Parameter(torch.randn(sasrec.LENGTH, sasrec.WIDTH) / 8)
        self.blocks = nn.ModuleList(Block() for _ in range(sasrec.BLOCKS))
        self.norm = nn.LayerNorm(sasrec.WIDTH)
        self.mask = nn.Transformer.generate_square_subsequent_mask(sasrec.LENGTH)

    def forward(self, history, targets, negatives):
        x = self.items(history) * sasrec.WIDTH**0.5 + self.positions
        for block in self.blocks:
            x = block(x, self.mask)
        x = self.norm(x)
        positive = (x * self.items(targets)).sum(-1, keepdim=True)
        return (
            -torch.cat([positive, x @ self.items(negatives).T], -1).log_softmax(-1)[..., 0].mean()
        )


class Clicks(nn.Module):
    clips = True

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            table(height, width)
            if size == 1
            else nn.EmbeddingBag(height, width, mode="sum", sparse=True, padding_idx=0)
            for height, width, size in zip(clicks.HEIGHTS, clicks.WIDTHS, clicks.BAG_SIZES)
        )
        sizes = [clicks.NUMBERS + sum(clicks.WIDTHS), *clicks.HIDDEN]
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(sizes[0], clicks.RANK, False), nn.Linear(clicks.RANK, sizes[0]))
            for _ in range(clicks.CROSS_LAYERS)
        )
        hidden = [
            (nn.Linear(*pair), nn.ReLU(), nn.Dropout(0.1)) for pair in itertools.pairwise(sizes)
        ]
        self.mlp = nn.Sequential(*itertools.chain(*hidden), nn.Linear(sizes[-1], 1))

    def forward(self, numbers, features, labels):
        x = first = torch.cat([numbers, *(own(ids) for own, ids in zip(self.tables, features))], -1)
        for layer in self.cross:
            x = x + first * layer(x)
        return F.binary_cross_entropy_with_logits(self.mlp(x)[:, 0], labels)


class HashGrid(nn.Module):
    clips = False

    def __init__(self, hidden=hash_grid.HIDDEN):
        super().__init__()
        self.grid = table(hash_grid.LEVELS * hash_grid.ROWS, hash_grid.FEATURES, 1e-4)
        first = nn.Linear(hash_grid.LEVELS * hash_grid.FEATURES, hidden)
        self.mlp = nn.Sequential(
            first, nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 3)
        )
        self.resolutions = torch.tensor(hash_grid.RESOLUTIONS)[:, None, None]
        self.corners, self.primes = (
            torch.tensor(np.int64(x)) for x in (hash_grid.CORNERS, hash_grid.PRIMES)
        )
        self.firsts = torch.arange(hash_grid.LEVELS)[:, None] * hash_grid.ROWS

    def forward(self, points, colours):
        position = points[:, None, None] * self.resolutions
        cell = position.floor()
        x, y, z = ((cell.long() + self.corners) * self.primes).unbind(-1)
        weights = torch.where(self.corners > 0, position - cell, 1 - (position - cell)).prod(-1)
        found = self.grid(((x ^ y ^ z) & (hash_grid.ROWS - 1)) + self.firsts) * weights[..., None]
        return F.mse_loss(self.mlp(found.sum(2).flatten(1)), colours)


class TransE(nn.Module):
    clips = False

    def __init__(self):
        super().__init__()
        self.entities, self.relations = (
            table(x, transe.WIDTH, 0.05) for x in transe_problem.graph()[:2]
        )

    def forward(self, triples, shared, nearby):
        heads, tails = self.entities(triples[:, 0]), self.entities(triples[:, 2])
        queries = heads + self.relations(triples[:, 1])
        true = (queries - tails).norm(dim=-1)
        near = (queries[:, None] - self.entities(nearby)).norm(dim=-1)
        near = near.masked_fill(nearby == triples[:, 2:], torch.inf)
        logits = -torch.column_stack([true, near, torch.cdist(queries, self.entities(shared))])
        return (logits.logsumexp(1) + true + transe.PENALTY * (heads**2 + tails**2).sum(-1)).mean()


MODELS = {"sasrec": SASRec, "clicks": Clicks, "hash_grid": HashGrid, "transe": TransE}


def as_tensors(batch):
    return [as_tensors(x) if isinstance(x, list) else torch.as_tensor(x) for x in batch]


class Run:
    """As `runs.Run`. ``SparseAdam`` is lazy and has no weight decay, so it does a little less."""

    def __init__(self, name, batches, rate=1e-3):
        self.model, self.batches = MODELS[name](), map(as_tensors, batches)
        self.began = time.perf_counter()
        tables = {x.weight for x in self.model.modules() if getattr(x, "sparse", False)}
        self.optimizers = [torch.optim.SparseAdam(list(tables), rate)]
        if dense := [x for x in self.model.parameters() if x not in tables]:
            self.optimizers.append(torch.optim.AdamW(dense, rate, fused=True))

    def __call__(self):
        self.model.zero_grad()
        loss = self.model(*next(self.batches))
        loss.backward()
        if self.model.clips:
            self.clip()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()

    def clip(self):
        """``clip_grad_norm_`` does not take sparse gradients."""
        values = []
        for x in self.model.parameters():
            x.grad = x.grad.coalesce() if x.grad.is_sparse else x.grad
            values.append(x.grad.values() if x.grad.is_sparse else x.grad)
        torch._foreach_mul_(values, 1 / nn.utils.get_total_norm(values).clamp(min=1))

    def finish(self):
        pass
