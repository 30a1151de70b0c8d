"""The reference step in other libraries. Each returns a function that takes one step on fresh
ids, and a function that reads its table."""

import itertools
import logging

import numpy as np

from benchmarks.measure import peer

RATE, ACCUMULATOR, EPS = 0.01, 0.0, 1e-8


def pytorch(name, table, batches, y, offsets=None, device="cpu"):
    torch = peer("torch")
    if torch is None:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    kind = torch.nn.Embedding if offsets is None else torch.nn.EmbeddingBag
    options = {} if offsets is None else dict(mode="sum", include_last_offset=True)
    weight = torch.tensor(table, device=device)
    layer = kind.from_pretrained(weight, freeze=False, sparse=True, **options)
    make = dict(sgd=torch.optim.SGD, adagrad=torch.optim.Adagrad, adam=torch.optim.SparseAdam)[name]
    opt = make(list(layer.parameters()), lr=RATE, **({} if name == "sgd" else {"eps": EPS}))
    batches = itertools.cycle(torch.tensor(batches, device=device).long())
    y = torch.tensor(y, device=device)
    extra = () if offsets is None else (torch.tensor(offsets, device=device).long(),)

    def step():
        opt.zero_grad()
        (layer(next(batches), *extra) * y).sum().backward()
        opt.step()

    return step, lambda: layer.weight.detach().cpu().numpy()


def paddle(name, table, batches, y):
    paddle = peer("paddle")
    if paddle is None:
        return None
    layer = paddle.nn.Embedding(*table.shape, sparse=True)
    layer.weight.set_value(table)
    make, options = {
        "sgd": (paddle.optimizer.SGD, {}),
        "adagrad": (paddle.optimizer.Adagrad, {"epsilon": EPS}),
        "adam": (paddle.optimizer.Adam, {"lazy_mode": True}),
    }[name]
    opt = make(RATE, parameters=layer.parameters(), **options)
    batches = itertools.cycle([paddle.to_tensor(ids.astype(np.int64)) for ids in batches])
    y = paddle.to_tensor(y)

    def step():
        (layer(next(batches)) * y).sum().backward()
        opt.step()
        opt.clear_grad(set_to_zero=False)

    return step, lambda: layer.weight.numpy()


def fbgemm_layer(name, table):
    """FBGEMM's fused table, which has no Adam on a CPU."""
    logging.disable(logging.INFO)  # it logs its whole configuration
    if name == "adam" or peer("torch") is None or peer("fbgemm_gpu") is None:
        return None
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_SGD if name == "sgd" else tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        eps=EPS,
    )
    layer.split_embedding_weights()[0].copy_(torch.tensor(table))
    return layer


def fbgemm(name, table, batches, y, offsets=None):
    layer = fbgemm_layer(name, table)
    if layer is None:
        return None
    import torch

    offsets = torch.tensor(np.arange(len(y) + 1) if offsets is None else offsets).long()
    batches, y = itertools.cycle(torch.tensor(batches).long()), torch.tensor(y)

    def step():
        (layer(next(batches), offsets) * y).sum().backward()

    return step, lambda: layer.split_embedding_weights()[0].numpy()
