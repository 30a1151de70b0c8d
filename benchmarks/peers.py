"""The reference step in other libraries.

Each function gives a call that takes one step on fresh ids, and a call that reads the table. It
gives None if the library is not installed, or lacks the optimizer.
"""

import itertools
import logging

import numpy as np

from benchmarks.measure import peer
from benchmarks.workload import EPS, RATES


def pytorch(name, data):
    if (torch := peer("torch")) is None:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    kind = torch.nn.Embedding if data.offsets is None else torch.nn.EmbeddingBag
    options = {} if data.offsets is None else dict(mode="sum", include_last_offset=True)
    layer = kind.from_pretrained(torch.tensor(data.table), freeze=False, sparse=True, **options)
    make = dict(sgd=torch.optim.SGD, adagrad=torch.optim.Adagrad, adam=torch.optim.SparseAdam)[name]
    opt = make(list(layer.parameters()), lr=RATES[name], **({} if name == "sgd" else {"eps": EPS}))
    batches, y = itertools.cycle(torch.tensor(data.batches).long()), torch.tensor(data.y)
    offsets = () if data.offsets is None else (torch.tensor(data.offsets).long(),)

    def step():
        opt.zero_grad()
        torch.nn.functional.mse_loss(layer(next(batches), *offsets), y, reduction="sum").backward()
        opt.step()

    return step, lambda: layer.weight.detach().numpy()


def paddle(name, data):
    if (paddle := peer("paddle")) is None:
        return None
    zeros = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(0))
    layer = paddle.nn.Embedding(*data.table.shape, sparse=True, weight_attr=zeros)
    layer.weight.set_value(data.table)
    make, options = {
        "sgd": (paddle.optimizer.SGD, {}),
        "adagrad": (paddle.optimizer.Adagrad, {"epsilon": EPS}),
        "adam": (paddle.optimizer.Adam, {"lazy_mode": True}),
    }[name]
    opt = make(RATES[name], parameters=layer.parameters(), **options)
    batches = itertools.cycle([paddle.to_tensor(ids.astype(np.int64)) for ids in data.batches])
    y = paddle.to_tensor(data.y)

    def step():
        paddle.nn.functional.mse_loss(layer(next(batches)), y, reduction="sum").backward()
        opt.step()
        opt.clear_grad(set_to_zero=False)

    return step, lambda: layer.weight.numpy()


def fbgemm_layer(name, tables):
    """FBGEMM's batched tables with their fused optimizer. It has no Adam on a CPU."""
    logging.disable(logging.INFO)  # it logs its whole configuration
    if name == "adam" or peer("torch") is None or peer("fbgemm_gpu") is None:
        return None
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for table in tables],
        optimizer=tbe.OptimType.EXACT_SGD if name == "sgd" else tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=RATES[name],
        eps=EPS,
    )
    for weights, table in zip(layer.split_embedding_weights(), tables):
        weights.copy_(torch.from_numpy(table))
    return layer


def fbgemm(name, data):
    """``data.table`` may be a list of tables, with the ids and bags of each in turn."""
    layer = fbgemm_layer(name, data.table if isinstance(data.table, list) else [data.table])
    if layer is None:
        return None
    import torch

    offsets = np.arange(len(data.y) + 1) if data.offsets is None else data.offsets
    offsets, y = torch.tensor(offsets).long(), torch.tensor(data.y)
    batches = itertools.cycle(torch.tensor(data.batches).long())

    def step():
        torch.nn.functional.mse_loss(layer(next(batches), offsets), y, reduction="sum").backward()

    return step, lambda number=0: layer.split_embedding_weights()[number].numpy()
