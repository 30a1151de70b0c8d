"""A stack of tables gets a sparse gradient, and trains as under dense optax."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from dense_runs import plain_step
from harness import close, normal, same_bits, trees_close
from jaxops import optim
from passes import first_by_default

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
    "in a loop": lambda stack, ids: jax.lax.fori_loop(
        0, LEVELS, lambda i, total: total + stack[i][jnp.asarray(ids)[i]], jnp.zeros((16, WIDTH))
    ),
    "mapped over numbers": lambda stack, ids: jax.vmap(lambda k, i: stack[k][i])(
        LEVEL[:, 0] - 1, ids
    ),
    "some levels": lambda stack, ids: stack[::-1][1:3][:, ids[0]],
    "levels by ids": lambda stack, ids: stack[ids[0, :3] % (LEVELS + 3)][:, ids[1]],
    "one row": lambda stack, ids: stack[ids[0, 0] % LEVELS, ids[0, 1]],
    "filled": lambda stack, ids: stack.at[LEVEL + 1, ids].get(mode="fill", fill_value=2),
    "clipped": lambda stack, ids: stack.at[LEVEL + 1, ids].get(mode="clip"),
    "mapped last": jax.vmap(lambda table, ids: jnp.take(table, ids, 0, mode="wrap"), out_axes=1),
    "mapped bags": jax.vmap(
        lambda table, ids: jaxops.embedding_bag(ids.reshape(4, 4) % ROWS, table, padding_idx=5)
    ),
    "under jit and checkpoint": jax.jit(jax.checkpoint(lambda stack, ids: stack[LEVEL, ids])),
    "in a cond": lambda stack, ids: jax.lax.cond(
        ids[0, 0] > 0, lambda: stack[0][ids], lambda: stack[1][ids]
    ),
}
FILLS_WITH_NAN = ["along an axis", "mapped embedding"]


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


def values():
    return jnp.array(normal(np.random.default_rng(0), *STACK.shape))


@pytest.mark.parametrize("name", first_by_default(READS, 9))
def test_the_gradient_is_sparse_and_equals_the_dense_one(name):
    ids = IDS.copy()
    ids[1, :4] = 5, 5, -1, 5 if name in FILLS_WITH_NAN else ROWS + 7
    loss = loss_of(READS[name])
    value, found = jax.jit(jaxops.value_and_grad(loss))(values(), ids)
    assert (found.shape, found.value.shape[1:]) == (STACK.shape, (WIDTH,))
    assert len(found.rows) <= 2 * IDS.size
    trees_close((value, found.to_dense()), jax.jit(jax.value_and_grad(loss))(values(), ids), 1e-4)


@pytest.mark.parametrize(
    "name", first_by_default(["indexed", "mapped", "scanned", "level by level"])
)
@pytest.mark.parametrize("catch_up", [False, True])
def test_a_step_costs_the_batch(name, catch_up):
    report = explain(READS[name], jaxops.optim.adam(0.1, catch_up=catch_up))
    assert report.ok and report[0].is_table, report


def test_jax_grad_of_a_stack_is_reported():
    opt = optax.adam(0.1)
    step = jax.jit(plain_step(loss_of(READS["indexed"]), opt), donate_argnums=(0, 1))
    report = jaxops.explain_step(step)(STACK, jax.eval_shape(opt.init, STACK), IDS)
    assert kinds(report)[0] == ["dense gradient"]


OPTIMIZERS = {
    "caught-up adamw": lambda module, **lag: module.adamw(0.1, weight_decay=0.1, **lag),
    "sgd": lambda module, **_: module.sgd(0.1),
    "adagrad": lambda module, **_: module.adagrad(0.1),
    "caught-up momentum": lambda module, **lag: module.sgd(0.1, 0.9, **lag),
    "caught-up rmsprop": lambda module, **lag: module.rmsprop(0.01, **lag),
    "clipped": lambda module, **lag: optax.chain(
        module.clip_by_global_norm(0.01), module.adam(0.1, **lag)
    ),
    "guarded": lambda module, **lag: optax.apply_if_finite(module.adam(0.1, **lag), 3),
}


def train(opt, read=READS["mapped"], start=values, state=None, **options):
    table, step = start(), jaxops.make_step(loss_of(read), opt, **options)
    state = opt.init(table) if state is None else state
    for i in range(6):
        table, state, _ = step(table, state, (IDS + 3 * i) % 40)
    return (
        optim.catch_up(table, state)
        if "CatchUpState" in repr(jax.tree.structure(state))
        else (table, state)
    )


@pytest.mark.parametrize("name", first_by_default(OPTIMIZERS, 2))
def test_training_gives_the_result_of_dense_optax(name):
    found, _ = train(OPTIMIZERS[name](optim, catch_up=True))
    close(found, train(OPTIMIZERS[name](optax), sparse=False)[0], 1e-3)


@pytest.mark.parametrize(
    "opt",
    first_by_default(
        [
            optax.chain(optim.rowwise_adagrad(0.1), optim.param_ema(0.5)),
            optim.adam(0.1, per_row_count=True),
            optim.ftrl(0.1),
            optim.accumulate(optim.adam(0.1, catch_up=True), 2),
            optim.lazy(optax.lion(0.1)),
        ]
    ),
)
def test_a_stack_trains_as_one_table_of_all_its_rows(opt):
    found = train(opt)
    expected = train(
        opt, lambda table, ids: table[LEVEL * ROWS + ids], lambda: values().reshape(-1, WIDTH)
    )
    jax.tree.map(lambda a, b: close(a.reshape(b.shape), b, 1e-4), found, expected)


@pytest.mark.slow
def test_a_bfloat16_stack_moves_as_a_float32_one():
    opt = optim.adam(1e-3, catch_up=True)
    starts = [values().astype("bfloat16").astype(dtype) for dtype in ("bfloat16", "float32")]
    found, expected = (np.float32(train(opt, start=x.copy)[0]) - np.float32(x) for x in starts)
    np.testing.assert_allclose(np.vdot(found, expected), np.vdot(expected, expected), 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_state_with_one_mark_for_each_level_trains_on():
    """Earlier releases stored it so."""
    opt = optim.adam(0.1, catch_up=True)
    state = opt.init(values())
    stored = jax.tree.map(
        jnp.copy, state._replace(row_marks=jax.tree.map(lambda x: x[:, 0], state.row_marks))
    )
    jax.tree.map(same_bits, optim.upgrade_state(values(), stored, opt), state)
    trees_close(train(opt, state=stored), train(opt))


def test_an_optimizer_that_mixes_the_rows_of_a_level_is_refused():
    centre = optax.stateless_with_tree_map(lambda g, _: g - g.mean(1, keepdims=True))
    with pytest.raises(ValueError, match="not row-local"):
        explain(READS["indexed"], optim.lazy(centre))


def test_work_on_every_element_is_done_on_the_rows_under_sparse_true():
    loss = loss_of(lambda stack, ids: jnp.tanh(3 * stack)[LEVEL, ids])
    assert "sparse=True" in jaxops.explain_grad(loss)(STACK, IDS)[0].reason
    close(jaxops.grad(loss, sparse=True)(values(), IDS).to_dense(), jax.grad(loss)(values(), IDS))


def test_a_level_that_is_used_whole_makes_the_gradient_dense():
    loss = loss_of(lambda stack, ids: stack[LEVEL, ids] + stack[1].mean(0))
    close(jaxops.grad(loss)(values(), IDS), jax.grad(loss)(values(), IDS))


def test_a_gradient_of_a_stack_as_a_value():
    g = jaxops.SelectedRows([7, 1, 7], (2, 5), [[1.0], [2.0], [3.0]])
    dense = np.zeros((2, 5, 1), np.float32)
    dense[1, 2], dense[0, 1] = 4, 2
    assert repr(g) == "SelectedRows(rows=[7, 1, 7], height=(2, 5), value=float32[3, 1])"
    for same in (
        g,
        pickle.loads(pickle.dumps(g)),
        jax.jit(lambda g: (g + g) / 2)(g),
        g.with_int_rows(),
    ):
        same_bits(jnp.zeros((2, 5, 1)) + same, dense)
    same_bits(g.to_bcoo().todense(), dense)
    opt, stack = optim.adam(0.1, catch_up=True), jnp.ones((2, 5, 1))
    assert optim.reset_rows(opt, stack, opt.init(stack), g * 3)[0].ravel().tolist()[::7] == [1, 3]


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
        levels = stack[ids.ravel() % 16].cumsum(2)
        return jnp.take_along_axis(levels, ids.reshape(-1, 1, 1), 1)

    stack = jax.ShapeDtypeStruct((16, 2**19, 2), "float32")
    report = explain(whole_levels, table=stack, ids=jax.ShapeDtypeStruct((16, 1024), "int32"))
    ((finding,),) = (x.findings for x in report if not x.ok)
    assert finding.kind == "temporaries"
    assert finding.source.startswith(__file__)
    assert repr(report).startswith("slow")
