"""`jaxops.nnx`, against Flax's own functions with optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, trees_close
from jaxops import SelectedRows
from step_cost import TALL, passes_over_the_table

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = pytest.mark.nnx

IDS = np.array([[1, 5, 1, 7], [0, 5, 2, 2], [8, 1, 3, 5]], np.int32)
TABLE = nnx.PathContains("embedding")


def filled(key, shape, dtype=jnp.float32):
    """An initializer that compiles nothing."""
    return jnp.asarray(np.random.default_rng(sum(shape)).normal(size=shape), dtype)


class Model(nnx.Module):
    def __init__(self, height=9):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(height, 4, embedding_init=filled, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.activation = nnx.gelu
        self.head = nnx.Linear(4, 1, kernel_init=filled, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.activation(self.dropout(self.norm(self.embed(ids)))))[:, 0]


def loss_fn(model, ids):
    return jnp.mean((model(ids) - ids % 2) ** 2)


def is_sparse(x):
    return isinstance(x, SelectedRows)


def comparable(tree):
    """A tree with dense gradients for sparse ones, and the bits of each random key."""

    def plain(x):
        if is_sparse(x):
            return x.to_dense()
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return jax.tree.map(plain, tree, is_leaf=is_sparse)


def tutorial_step(value_and_grad):
    def train_step(model, optimizer, metrics, ids):
        def loss_and_outputs(model):
            outputs = model(ids)
            return jnp.mean((outputs - ids % 2) ** 2), outputs

        (loss, _), grads = value_and_grad(loss_and_outputs, has_aux=True)(model)
        metrics.update(values=loss)
        optimizer.update(model, grads)

    return train_step


def trainee(opt, height=9):
    model = Model(height)
    return model, nnx.Optimizer(model, opt, wrt=nnx.Param), nnx.metrics.Average()


def after_training(value_and_grad, opt):
    step, objects = nnx.jit(tutorial_step(value_and_grad), donate_argnums=(0, 1)), trainee(opt)
    for ids in IDS:
        step(*objects, ids)
    return comparable(nnx.state(objects))


def test_the_tutorial_step_trains_as_the_dense_one():
    """Parameters, statistics, random streams, the optimizer's state and the metrics all agree."""
    ours = functools.partial(jaxops.nnx.value_and_grad, sparse=TABLE)
    trees_close(
        after_training(ours, jaxops.optim.adagrad(0.1)),
        after_training(nnx.value_and_grad, optax.adagrad(0.1)),
    )


def test_the_donated_step_costs_the_batch():
    step = nnx.jit(tutorial_step(jaxops.nnx.value_and_grad), donate_argnums=(0, 1))
    lowered = step.lower(*trainee(jaxops.optim.adamw(0.1), TALL), IDS[0])
    assert not passes_over_the_table(lowered.compile())


@pytest.mark.parametrize("graph", [True, False])
def test_a_table_that_the_loss_only_reads_is_not_returned_by_the_step(graph):
    """Without graph updates, ``nnx.jit`` returns, and so copies, only what seems changed."""

    @nnx.jit(donate_argnums=(0, 1), graph=graph, graph_updates=False)
    def step(student, optimizer, teacher, ids):
        gradient = jaxops.nnx.grad(lambda s, t: ((s(ids) - t(ids)) ** 2).sum(), graph=graph)
        optimizer.update(student, gradient(student, teacher))

    student, teacher = (nnx.Embed(TALL, 1, embedding_init=filled, rngs=nnx.Rngs(0)) for _ in "st")
    optimizer = nnx.Optimizer(student, jaxops.optim.sgd(0.1), wrt=nnx.Param, graph=graph)
    assert not passes_over_the_table(step.lower(student, optimizer, teacher, IDS[0]).compile())


def scanned(model, ids):
    each = nnx.scan(lambda model, ids: (model, loss_fn(model, ids)))
    return each(model, jnp.stack([ids, ids + 1]))[1].sum()


NESTED = {
    "jit": nnx.jit(loss_fn),
    "remat": nnx.remat(loss_fn),
    "scan": scanned,
    "cond": lambda m, i: nnx.cond(i[0] > 0, loss_fn, lambda m, i: loss_fn(m, i + 1), m, i),
    "vmap": lambda m, i: nnx.vmap(lambda e, j: e(j).sum(), in_axes=(None, 0))(m.embed, i).var(),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NESTED)
def test_the_loss_may_use_flax_s_transformations(name):
    """Each of them passes the table in and out again."""
    agrees_with_flax(lambda m: m.grad(NESTED[name]), lambda: (Model(), IDS[0]), tables=1)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        optimizer.update(model, jaxops.nnx.grad(NESTED[name])(model, ids))

    objects = trainee(jaxops.optim.adam(0.1), TALL)[:2]
    assert not passes_over_the_table(step.lower(*objects, IDS[0]).compile())


def agrees_with_flax(transformed, make_args, *, tables):
    """The results and the arguments afterwards are those of Flax, with so many sparse leaves."""

    def run(module):
        args = make_args()
        result = transformed(module)(*args)
        return result, nnx.state(args)

    ours, theirs = jax.jit(lambda: (run(jaxops.nnx), run(nnx)))()
    assert (
        sum(is_sparse(x) and len(x.value) > 0 for x in jax.tree.leaves(ours, is_sparse)) == tables
    )
    trees_close(comparable(ours), comparable(theirs))


class Towers(nnx.Module):
    def __init__(self, shared):
        self.left, self.right = (Model().embed for _ in range(2))
        self.calls = nnx.Variable(jnp.zeros(()))
        if shared:
            self.right.embedding = self.left.embedding

    def __call__(self, ids):
        self.calls[...] += 1
        return jnp.sin(self.left(ids) * self.right(ids[::-1])).sum() * self.calls[...]


def growing(model):
    model.seen = nnx.Intermediate(model.left(IDS[1]))
    return model(IDS[0]), {"name": "towers", "rows": model.right(IDS[2])}


def with_arguments(model, scale, *, other):
    return model(IDS[0]) * other(IDS[1]) * scale


def of_towers(*others, shared=False):
    return lambda: (Towers(shared), *others)


CALLS = {
    "shared table": (lambda m: m.grad(lambda t: t(IDS[0])), of_towers(shared=True), 1),
    "decorator, a new variable and aux": (
        lambda m: lambda t: m.grad(has_aux=True)(growing)(t)[0],
        of_towers(),
        2,
    ),
    "DiffState": (
        lambda m: m.grad(lambda t: t(IDS[0]), argnums=nnx.DiffState(0, nnx.PathContains("left"))),
        of_towers(),
        1,
    ),
    "several argnums": (
        lambda m: m.value_and_grad(
            lambda a, scale, b: with_arguments(a, scale, other=b),
            argnums=(nnx.DiffState(2, nnx.Variable), 1, 0),
        ),
        lambda: (Towers(False), 2.0, Towers(True)),
        3,
    ),
    "keywords": (
        lambda m: lambda a, b: m.grad(lambda x, y, n=3: x(IDS[0]) * y(IDS[1]) * n)(y=b, x=a),
        lambda: (Towers(False), Towers(False)),
        2,
    ),
    "objects in a dict": (
        lambda m: m.grad(lambda d: d["towers"](IDS[0]) * d["table"][IDS[1]].sum() * d["w"][...]),
        lambda: ({"towers": Towers(True), "table": jnp.ones(9), "w": nnx.Variable(jnp.ones(()))},),
        2,
    ),
    "one object twice": (
        lambda m: m.grad(lambda a, b: a(IDS[0]) * b(IDS[1]), argnums=(0, 1)),
        lambda: (Towers(False),) * 2,
        2,
    ),
    "tree mode": (lambda m: m.grad(lambda t: t(IDS[0]), graph=False), of_towers(), 2),
    "no graph updates": (
        lambda m: m.grad(lambda t: t(IDS[0]), graph_updates=False),
        of_towers(shared=True),
        2,  # one variable, which both towers of the gradient hold
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_called_as_flax_s_is(name):
    transformed, make_args, tables = CALLS[name]
    agrees_with_flax(transformed, make_args, tables=tables)


def test_eagerly_aux_may_hold_anything_and_objects_keep_their_identity():
    model = Towers(shared=True)
    table = model.left.embedding[...]
    _, (name, same) = jaxops.nnx.grad(lambda m: (m(IDS[0]), ("a", m)), has_aux=True)(model)
    assert (name, same, model.calls[...]) == ("a", model, 1)
    assert model.left.embedding is model.right.embedding
    assert model.left.embedding[...].unsafe_buffer_pointer() == table.unsafe_buffer_pointer()


def test_sparse_takes_a_filter_or_a_prefix():
    def kinds(sparse):
        gradient = jaxops.nnx.grad(lambda m: m(IDS[0]), sparse=sparse)
        grads = jax.eval_shape(lambda: gradient(Towers(False)))
        return [is_sparse(grads[side]["embedding"].get_value()) for side in ("left", "right")]

    assert kinds(False) == [False, False]
    assert kinds(nnx.State({"left": False, "right": True})) == [False, True]
    with pytest.raises(ValueError, match=r"sparse is True for args\[0\]\['head'\]\['kernel'\]"):
        jaxops.nnx.grad(loss_fn, sparse=nnx.PathContains("kernel"))(Model(), IDS[0])


def test_bad_calls_name_the_cause():
    model = Towers(False)
    with pytest.raises(ValueError, match="bound methods"):
        jaxops.nnx.grad(model.__call__)
    with pytest.raises(ValueError, match="Inconsistent aliasing"):
        jaxops.nnx.grad(lambda a, b: a(IDS[0]))(model, model)
    with pytest.raises(TypeError, match="argnums names argument 1"):
        jaxops.nnx.grad(lambda m: m(IDS[0]), argnums=1)(model)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        jaxops.nnx.grad(lambda m: m(IDS[0]), has_aux=True)(model)
    with pytest.raises(TypeError, match="must be callable"):
        jaxops.nnx.grad(3)
    assert model.calls[...] == 0


def test_plain_grad_names_this_module():
    model = Model()
    with pytest.raises(TypeError, match=r"holds a BatchStat.*jaxops\.nnx\.grad"):
        jaxops.grad(loss_fn)(model, IDS[0])
    graph, state = nnx.split(model)
    with pytest.raises(TypeError, match=r"jaxops\.nnx\.grad"):
        jaxops.grad(lambda state: loss_fn(nnx.merge(graph, state), IDS[0]))(state)
    with pytest.raises(Exception, match=r"Cannot mutate(?s:.*)jaxops\.nnx\.grad"):
        jaxops.grad(lambda scale, model: scale * loss_fn(model, IDS[0]))(1.0, model)


def test_plain_grad_still_takes_a_model_of_floats():
    grads = jaxops.grad(lambda m: m(IDS[0]).sum())(Model().embed)
    close(grads.embedding.get_value().to_dense()[:, 0], np.bincount(IDS[0], minlength=9))
