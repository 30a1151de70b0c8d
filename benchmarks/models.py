"""Unchanged Flax and Equinox models, many tables, and chains of transformations."""

import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import measure, step
from benchmarks.measure import target
from benchmarks.peers import EPS, RATE
from jaxops import optim

HEIGHTS = np.geomspace(1e3, 1e6, 26).astype(int).tolist()
WIDTH, BATCH, HIDDEN = 32, 2048, 64


def one_table():
    table, batches, y = step.workload()

    def flax(table, ids, y):
        return (nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids) * y).sum()

    def equinox(table, ids, y):
        return (jax.vmap(eqx.nn.Embedding(weight=table))(ids) * y).sum()

    adamw = optim.adamw(RATE)
    clipped = optax.chain(optim.clip_by_global_norm(1.0), adamw)
    setups = {
        "adam": (optim.adam(RATE), step.lookup_loss),
        "Flax": (optim.adam(RATE), flax),
        "Equinox": (optim.adam(RATE), equinox),
        "lazy": (optim.lazy(optax.adam(RATE)), step.lookup_loss),
        "adamw": (adamw, step.lookup_loss),
        "clipped": (clipped, step.lookup_loss),
    }
    calls = {k: step.trainer(opt, table, batches, y, loss) for k, (opt, loss) in setups.items()}
    results = {who: np.asarray(call()[0]) for who, call in list(calls.items())[:4]}
    step.check_first_step("adam", table, batches[0], y, results)
    del results
    like = jax.eval_shape(jaxops.grad(step.lookup_loss), table, batches[0], y)
    for name, tx in {"accumulated": adamw, "accumulated, clipped": clipped}.items():
        calls[name] = step.trainer(optim.accumulate(tx, 4, like=like), table, batches, y)
    temporaries = calls["accumulated, clipped"].temp_bytes / table.nbytes
    for name in ("accumulated", "accumulated, clipped"):
        calls[name] = lambda call=calls[name]: [call() for _ in range(4)]
    t = measure.race(calls)
    return [
        target("Flax, time over jaxops.embedding", t["Flax"] / t["adam"], at_most=1.15),
        target("Equinox, time over jaxops.embedding", t["Equinox"] / t["adam"], at_most=1.15),
        target("lazy(optax.adam), time over optim.adam", t["lazy"] / t["adam"], at_most=1.5),
        target("AdamW, time with clipping", t["clipped"] / t["adamw"], at_most=1.25),
        target("  and accumulation", t["accumulated, clipped"] / t["accumulated"], at_most=1.25),
        target("  temporaries, in tables", temporaries, at_most=0.5),
    ]


def mlp_loss(params, ids, labels):
    tables, (first, second) = params
    x = jnp.concatenate([table[column] for table, column in zip(tables, ids)], 1)
    return ((jax.nn.relu(x @ first) @ second - labels) ** 2).mean()


def pytorch_step(torch, params, batches, labels):
    torch.sparse.check_sparse_tensor_invariants.disable()
    tables, (first, second) = params = jax.tree.map(
        lambda x: torch.tensor(x, requires_grad=True), params
    )
    opt = torch.optim.Adagrad([*tables, first, second], RATE, eps=EPS)
    batches, labels = itertools.cycle(torch.tensor(batches).long()), torch.tensor(labels)

    def take_step():
        opt.zero_grad()
        rows = [torch.embedding(t, column, sparse=True) for t, column in zip(tables, next(batches))]
        loss = (((torch.cat(rows, 1) @ first).relu() @ second - labels) ** 2).mean()
        loss.backward()
        opt.step()
        return loss.item()

    return take_step


def many_tables():
    rng = np.random.default_rng(0)

    def weights(*shape):
        return 0.05 * rng.standard_normal(shape, np.float32)

    params = [weights(n, WIDTH) for n in HEIGHTS], (weights(26 * WIDTH, HIDDEN), weights(HIDDEN))
    batches = np.stack([measure.zipf_ids(rng, n, (16, BATCH)) for n in HEIGHTS], 1)
    data = params, batches, weights(BATCH)
    dense = step.trainer(step.optimizer("adagrad", optax), *data, mlp_loss, jax.value_and_grad)
    ours = step.trainer(step.optimizer("adagrad"), *data, mlp_loss)
    calls = {"jaxops": lambda: ours()[2], "dense optax": lambda: dense()[2]}
    if torch := measure.peer("torch"):
        calls["PyTorch"] = pytorch_step(torch, *data)
    losses = np.array([[float(call()) for _ in range(3)] for call in calls.values()])
    np.testing.assert_allclose(losses / losses[0], 1, 1e-2)
    times = measure.race(calls)
    measure.table("26 tables, Adagrad", ["", "Step (ms)"], list(times.items()))
    name = f"26 tables, time to compile ({ours.compile_seconds:.1f} s) over dense optax"
    yield target(name, ours.compile_seconds / dense.compile_seconds, at_most=2)
    if torch:
        yield target(
            "26 tables, speed over PyTorch", times["PyTorch"] / times["jaxops"], at_least=2
        )


def main():
    measure.targets([*one_table(), *many_tables()])
