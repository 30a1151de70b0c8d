"""One of two processes that train a row-sharded table: ``two_hosts.py NUMBER PORT FOLDER``."""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxops

OPT = jaxops.optim.adam(0.1)


def train(place):
    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        grads = jaxops.grad(lambda t: jnp.sin(jaxops.embedding(ids, t)).sum())(table)
        updates, state = OPT.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    rng = np.random.default_rng(0)
    table = place(rng.standard_normal((16, 4), np.float32))
    state = OPT.init(table)
    for ids in rng.integers(-1, 16, (3, 8), np.int32):
        table, state = step(table, state, place(ids))
    return {"table": table, "state": state}


def ship(base, tree):
    """Whole arrays are refused, and each host's own shards make a chain."""
    with pytest.raises(ValueError, match="spread over several hosts"):
        jaxops.fingerprint(tree)
    base, tree = jax.tree.map(
        lambda x: [shard.data for shard in x.addressable_shards], (base, tree)
    )
    rebuilt = jaxops.apply_delta(base, jaxops.changed_rows(tree, jaxops.fingerprint(base)))
    jax.tree.map(np.testing.assert_array_equal, rebuilt, tree)


def change_hands(split):
    """The manual's way for hosts to agree on rows, and then a reset and growth of a split table."""
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text("utf-8")
    manual = {"jax": jax, "np": np}
    exec(re.search(r"(?s)### Several hosts.*?```python\n(.*?)```", page)[1], manual)
    ids = np.array([[2**40, 2**41], [2**64 - 7, 2**40]], np.uint64).T
    own = ids[jax.process_index()]
    vocabulary = jaxops.Vocabulary(3, shards=4)
    rows, claims = manual["claim_on_every_host"](vocabulary, own)
    np.testing.assert_equal(vocabulary.lookup(own), rows)
    np.testing.assert_equal(rows, jaxops.Vocabulary(3).claim(ids)[0][jax.process_index()])

    opt = jaxops.optim.with_owners(OPT, jax.nn.initializers.constant(5.0))
    with jax.set_mesh(split.mesh):
        table = jnp.ones(4, out_sharding=split)
        reset = jax.jit(jaxops.optim.reset_rows, static_argnums=0)(
            opt, table, opt.init(table), claims
        )
        vocabulary.claim(9)
        assert len(jaxops.optim.trained_vocabularies(reset[1], vocabulary)) == 2
        table, _ = jaxops.optim.grow(opt, *reset, np.full(4, 7.0))
        assert table.sharding == split
        assert jax.reshard(table, jax.P()).tolist() == [5, 5, 5, 1, 7, 7, 7, 7]


if __name__ == "__main__":
    number, port, folder = sys.argv[1:]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    split = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
    result = train(lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__))
    assert not result["table"].is_fully_addressable
    ship(jax.tree.map(jnp.zeros_like, result), result)
    change_hands(split)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, result)
