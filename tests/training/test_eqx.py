"""`jaxops.eqx`, against Equinox's own functions with optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, normal, trees_close
from jaxops import SelectedRows
from step_cost import TALL, passes_over_the_table

IDS = np.array([[1, 5, 1, 7], [0, 5, 2, 2], [8, 1, 3, 5]], np.int32)


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.MLP

    def __init__(self, height):
        self.embed = eqx.nn.Embedding(weight=jnp.array(normal(np.random.default_rng(0), height, 4)))
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.25)
        self.head = eqx.nn.MLP(4, 4, 4, 1, jax.nn.gelu, use_bias=False, key=jax.random.key(0))

    def __call__(self, i, state, key):
        x, state = self.norm(self.embed(i), state)
        return self.head(self.dropout(x, key=key))[0], state


def loss_fn(model, state, ids):
    keys = jax.random.split(jax.random.key(ids.sum()), len(ids))
    outputs, state = jax.vmap(model, (0, None, 0), (0, None), "batch")(ids, state, keys)
    return jnp.mean((outputs - ids % 2) ** 2), state


def is_sparse(x):
    return isinstance(x, SelectedRows)


def tutorial_step(value_and_grad, apply_updates, opt):
    @eqx.filter_jit(donate="all-except-first")
    def make_step(ids, model, state, opt_state):
        (loss, state), grads = value_and_grad(loss_fn, has_aux=True)(model, state, ids)
        updates, opt_state = opt.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return apply_updates(model, updates), state, opt_state, loss

    return make_step


def trainee(opt, height=9):
    model, state = eqx.nn.make_with_state(Model)(height)
    return model, state, opt.init(eqx.filter(model, eqx.is_array))


def after_training(value_and_grad, apply_updates, optimizers):
    opt = optimizers.adagrad(0.1)
    step, carry, losses = tutorial_step(value_and_grad, apply_updates, opt), trainee(opt), []
    for ids in IDS:
        *carry, loss = step(ids, *carry)
        losses.append(loss)
    assert carry[0].head.activation is jax.nn.gelu
    return jax.tree.leaves(eqx.filter((carry, losses), eqx.is_array))


def test_the_tutorial_step_trains_as_the_dense_one():
    trees_close(
        after_training(jaxops.eqx.filter_value_and_grad, jaxops.apply_updates, jaxops.optim),
        after_training(eqx.filter_value_and_grad, eqx.apply_updates, optax),
    )


def test_the_donated_step_costs_the_batch():
    opt = jaxops.optim.adamw(0.1)
    step = tutorial_step(jaxops.eqx.filter_value_and_grad, jaxops.apply_updates, opt)
    lowered = step.lower(IDS[0], *trainee(opt, TALL))
    assert not passes_over_the_table(lowered.compile().compiled)


class Scorer(eqx.Module):
    table: jax.Array
    ids: jax.Array
    power: int = 2

    def __call__(self, scale):
        return (scale * self.table[self.ids] ** self.power).sum()

    @jaxops.eqx.filter_grad
    def gradient(self, scale=1.0):
        """Its docstring."""
        return self(scale)


SCORER = Scorer(jnp.arange(4.0), jnp.array([3, 1, 3]))


def test_a_method_is_decorated_and_other_leaves_get_none():
    grads = SCORER.gradient(scale=0.5)
    close(grads.table.to_dense(), [0, 1, 0, 6])
    assert (grads.ids, grads.power) == (None, None)
    assert (Scorer.gradient.__name__, Scorer.gradient.__doc__) == ("gradient", "Its docstring.")


def test_a_decorator_with_options_and_aux_that_is_no_array():
    @jaxops.eqx.filter_grad(has_aux=True, sparse=False, holomorphic=True)
    def gradient(model, name):
        return model(1j), (name, model.power)

    grads, aux = gradient(Scorer(SCORER.table + 0j, SCORER.ids), "name")
    close(grads.table, [0, 2j, 0, 12j])
    assert aux == ("name", 2)


def test_it_is_a_pytree_so_that_filter_jit_traces_it_once():
    traces = []

    class Loss(eqx.Module):
        scale: jax.Array

        def __call__(self, model):
            traces.append(None)
            return model(self.scale)

    for scale in (1.0, 2.0):
        grads = eqx.filter_jit(jaxops.eqx.filter_grad(Loss(jnp.array(scale))))(SCORER)
        close(grads.table.to_dense(), scale * np.array([0, 2, 0, 12]))
    assert len(traces) == 1


def test_a_shared_table_gets_one_gradient():
    layer = eqx.nn.Embedding(weight=jnp.arange(8.0).reshape(4, 2))
    shared = eqx.nn.Shared((layer, layer), lambda x: x[1].weight, lambda x: x[0].weight)

    def loss(shared):
        left, right = shared()
        return left(jnp.array(1)) @ right(jnp.array(3))

    (ours,) = jax.tree.leaves(eqx.filter_jit(jaxops.eqx.filter_grad(loss))(shared), is_sparse)
    close(ours.to_dense(), [[0, 0], [6, 7], [0, 0], [2, 3]])


@pytest.mark.parametrize("keep", [True, eqx.is_array], ids=["model", "filtered model"])
def test_sparse_takes_a_tree_like_the_model(keep):
    model, state, _ = trainee(optax.identity())
    auto = jax.tree.map(lambda _: "auto", eqx.filter(model, keep))

    def gradient(where):
        both = jaxops.eqx.filter_grad(loss_fn, has_aux=True, sparse=eqx.tree_at(where, auto, True))
        return eqx.filter_eval_shape(both, model, state, IDS[0])[0]

    assert is_sparse(gradient(lambda m: m.embed.weight).embed.weight)
    with pytest.raises(ValueError, match=r"sparse is True for args\[0\]\.norm\.weight"):
        gradient(lambda m: m.norm.weight)


def test_bad_calls_name_the_cause():
    with pytest.raises(ValueError, match="as a tuple"):
        jaxops.eqx.filter_grad(Scorer.__call__, argnums=1)
    with pytest.raises(TypeError, match="must come by position"):
        jaxops.eqx.filter_grad(Scorer.__call__)(self=SCORER, scale=1.0)
    with pytest.raises(TypeError, match="must be callable"):
        jaxops.eqx.filter_grad(3)
    with pytest.raises(ValueError, match="pytree prefix"):
        jaxops.eqx.filter_grad(lambda tables: tables[0][0], sparse=[None])([SCORER.table])


@pytest.mark.parametrize("grad", [jaxops.grad, jaxops.explain_grad])
def test_plain_grad_names_this_module(grad):
    model, state, _ = trainee(optax.identity())
    with pytest.raises(TypeError, match=r"Equinox model holds .*jaxops\.eqx\.filter_grad"):
        grad(loss_fn, has_aux=True)(model, state, IDS[0])


def test_plain_grad_names_the_leaf_of_a_nested_model():
    with pytest.raises(TypeError, match=r"type int32 at \.ids.*jaxops\.eqx\.filter_grad"):
        jaxops.grad(lambda models: models[0](1.0))([SCORER])


def test_equinox_s_apply_updates_names_ours():
    with pytest.raises(ValueError, match=r"jaxops\.apply_updates"):
        eqx.apply_updates(SCORER, SCORER.gradient())


def test_plain_grad_blames_no_model_that_it_can_handle():
    grads = jaxops.grad(lambda model: model(1.0), allow_int=True)(SCORER)
    close(grads.table.to_dense(), [0, 2, 0, 12])
    with pytest.raises(TypeError, match=r"^mul got incompatible shapes"):
        jaxops.grad(lambda model: model(jnp.ones(2)), allow_int=True)(SCORER)
    with pytest.raises(TypeError, match="must return a scalar"):
        jaxops.grad(lambda layer, other: layer.weight)(eqx.nn.Embedding(weight=IDS * 1.0), SCORER)
