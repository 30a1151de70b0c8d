"""A stack of tables is never called cheap, and the reshape that is advised trains it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from dense_runs import plain_step
from harness import close, normal

LEVELS, ROWS, WIDTH = 4, 2048, 8
STACK = jax.ShapeDtypeStruct((LEVELS, ROWS, WIDTH), "float32")
IDS = np.random.default_rng(0).integers(0, ROWS, (LEVELS, 16), np.int32)
LEVEL = np.arange(LEVELS, dtype=np.int32)[:, None]
ADAM = jaxops.optim.adam(0.1)

READS = {
    "indexed": lambda stack, ids: stack[LEVEL, ids],
    "level by level": lambda stack, ids: jnp.stack([stack[i][ids[i]] for i in range(LEVELS)]),
    "unstacked": lambda stack, ids: jnp.stack([x[i] for x, i in zip(jnp.unstack(stack), ids)]),
    "cast": lambda stack, ids: stack.astype("bfloat16")[LEVEL, ids].astype("float32"),
    "one level": lambda stack, ids: stack[1, ids],
    "a traced level": lambda stack, ids: stack[ids[0, 0] % LEVELS][ids],
    "every level": lambda stack, ids: stack[:, ids[0]],
    "along an axis": lambda stack, ids: jnp.take_along_axis(stack, ids[..., None], 1),
    "mapped": jax.vmap(lambda table, ids: table[ids]),
    "mapped embedding": jax.vmap(lambda table, ids: jaxops.embedding(ids, table)),
    "scanned": lambda stack, ids: jax.lax.map(lambda x: x[0][x[1]], (stack, ids)),
    "reshaped": lambda stack, ids: stack.reshape(-1, WIDTH)[LEVEL * ROWS + ids],
}


def loss_of(read):
    def loss(table, ids):
        x = jax.nn.gelu(jax.nn.standardize(read(table, ids)))
        return (x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)).mean()

    return loss


def explain(read, opt=ADAM, table=STACK, ids=IDS, **options):
    step = jaxops.make_step(loss_of(read), opt, **options)
    return jaxops.explain_step(step)(table, jax.eval_shape(opt.init, table), ids)


def kinds(report):
    return [[finding.kind for finding in x.findings] for x in report]


@pytest.mark.parametrize("name", READS)
def test_a_trained_stack_is_reported_with_the_reshape(name):
    report = explain(READS[name])
    of_moments = [] if name == "a traced level" else ["stack"]  # Its gradient has one level.
    assert kinds(report) == [["stack"], of_moments, of_moments]
    assert report[0].findings[0].source.startswith(__file__)
    assert "reshape" in repr(report)
    assert "sparse=True" not in repr(report)


@pytest.mark.parametrize("opt", [jaxops.optim.sgd(0.1), jaxops.optim.adam(0.1, catch_up=True)])
def test_a_sparse_gradient_of_whole_levels_is_reported(opt):
    assert kinds(explain(READS["level by level"], opt, sparse=True))[0] == ["stack"]


@pytest.mark.parametrize("name", ["indexed", "one level", "every level", "mapped"])
def test_insisting_is_refused_and_never_advised(name):
    loss = loss_of(READS[name])
    with pytest.raises(ValueError, match=r"sparse is True.*stack of tables.*reshape"):
        jax.eval_shape(jaxops.grad(loss, sparse=True), STACK, IDS)
    assert "sparse=True" not in jaxops.explain_grad(loss)(STACK, IDS)[0].reason


def test_the_reshape_trains_as_the_stack_does_at_the_cost_of_the_batch():
    def read(table, ids):
        return table[LEVEL * ROWS + ids]

    stack, opt = normal(np.random.default_rng(0), *STACK.shape), optax.sgd(0.1)
    expected, _, _ = plain_step(loss_of(READS["indexed"]), opt)(stack, opt.init(stack), IDS)
    table, opt = jnp.array(stack.reshape(-1, WIDTH)), jaxops.optim.sgd(0.1)
    assert kinds(explain(read, opt, table)) == [[]]
    table, _, _ = jaxops.make_step(loss_of(read), opt)(table, opt.init(table), IDS)
    close(table.reshape(stack.shape), expected)


def test_a_stack_that_is_written_by_hand_costs_the_batch():
    step = jax.jit(lambda stack, ids: stack.at[LEVEL, ids].add(1), donate_argnums=0)
    assert kinds(jaxops.explain_step(step)(STACK, IDS)) == [[]]


def test_one_column_of_a_few_wide_rows_is_no_stack():
    def read(table, ids):
        return table[ids, ids % 512]

    table = jax.ShapeDtypeStruct((10_000, 512), "float32")
    assert "sparse=True" in repr(explain(read, table=table))
    assert explain(read, table=table, sparse=True).ok


def test_huge_temporaries_are_never_ok():
    def whole_levels(stack, ids):
        levels = stack[ids.ravel() % 16]
        return jnp.take_along_axis(levels, ids.reshape(-1, 1, 1), 1)

    stack = jax.ShapeDtypeStruct((16, 2**19, 2), "float32")
    report = explain(whole_levels, table=stack, ids=jax.ShapeDtypeStruct((16, 1024), "int32"))
    ((finding,),) = (x.findings for x in report if not x.ok)
    assert finding.kind == "temporaries"
    assert finding.source.startswith(__file__)
    assert repr(report).startswith("slow")
