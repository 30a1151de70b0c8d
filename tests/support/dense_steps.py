"""Each `make_step` of jaxops, written with the framework's own dense gradient."""

import equinox as eqx
import jax


def make_step(loss_fn, opt, has_aux=False):
    @eqx.filter_jit
    def step(model, state, *batch):
        value, grads = eqx.filter_value_and_grad(loss_fn, has_aux=has_aux)(model, *batch)
        updates, state = opt.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, value

    return step


def make_linen_step(loss_fn, has_aux=False):
    @jax.jit
    def step(state, *batch):
        def loss(params):
            return loss_fn(state.replace(params=params), *batch)

        value, grads = jax.value_and_grad(loss, has_aux=has_aux)(state.params)
        return state.apply_gradients(grads=grads), value

    return step


def make_nnx_step(loss_fn, has_aux=False):
    from flax import nnx

    @nnx.jit
    def step(model, optimizer, *batch):
        chosen = nnx.DiffState(0, optimizer.wrt)
        value, grads = nnx.value_and_grad(loss_fn, argnums=chosen, has_aux=has_aux)(model, *batch)
        optimizer.update(model, grads, value=value[0] if has_aux else value)
        return value

    return step
