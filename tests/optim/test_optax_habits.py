"""What people do with optax works on sparse gradients, or raises and names a form that does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, normal, trees_close
from jaxops import SelectedRows, optim
from losses import densified
from steps import problem, run

# Every row is touched, so that a lazy step equals the dense one.
IDS = np.array([3, 0, 1, 3, 2, 4])


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.LayerNorm()(nn.Embed(5, 4, name="table")(ids))
        return nn.Dense(1)(nn.gelu(nn.Dropout(0.2, deterministic=False)(x)))


def loss(params):
    return (Model().apply({"params": params}, IDS, rngs=jax.random.key(1)) ** 2).mean()


@pytest.fixture(scope="module")
def model():
    """Parameters, and their sparse gradient."""
    params = jax.jit(Model().init)(jax.random.key(0), IDS)["params"]
    return params, jax.jit(jaxops.grad(loss))(params)


def train(opt, params, grads):
    @jax.jit
    def step(params, state, grads):
        updates, state = optax.with_extra_args_support(opt).update(grads, state, params, value=1.0)
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for _ in range(3):
        params, state = step(params, state, grads)
    return params


def labels(tree):
    return jax.tree.map_with_path(lambda path, _: "a" if path[0].key == "table" else "b", tree)


def matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def partitioned(module, labels):
    return optax.partition({"a": module.adagrad(0.1), "b": optax.sgd(0.1)}, labels)


def decayed(module, mask):
    return optax.chain(optax.masked(module.adamw(0.1, weight_decay=0.5), mask), module.sgd(-1.0))


@pytest.mark.parametrize(
    ("tx", "remedy"),
    [
        (optax.masked(optim.adam(0.1), matrices), "on the parameters once"),
        (optim.lazy(optax.apply_every(2)), "accumulate"),
        (optim.lazy(optax.noisy_sgd(0.1, key=0)), "densify"),
    ],
)
def test_what_would_train_wrongly_or_slowly_is_refused(tx, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        run(tx, *problem(1))


@pytest.mark.parametrize(("build", "function"), [(partitioned, labels), (decayed, matrices)])
@pytest.mark.exhaustive
def test_labels_and_masks_from_a_function(build, function, model):
    params, grads = model
    with pytest.raises((TypeError, ValueError), match="on the parameters once"):
        train(build(optim, function), params, grads)
    expected = train(build(optax, function), params, densified(grads))
    for remedy in (build(optim, function(params)), optim.lazy(build(optim, function))):
        trees_close(train(remedy, params, grads), expected, 1e-4)


@pytest.mark.parametrize(
    "after",
    [
        optax.scale_by_schedule(optax.linear_schedule(1.0, 0.1, 3)),
        optax.contrib.reduce_on_plateau(0.5, patience=1),
    ],
    ids=["schedule", "plateau"],
)
@pytest.mark.exhaustive
def test_a_scaling_chained_after_an_optimizer(after, model):
    params, grads = model
    with pytest.raises(
        (TypeError, ValueError), match=r"jaxops\.optim\.lazy.*jaxops\.optim\.densify"
    ):
        train(optax.chain(optim.sgd(0.1), after), params, grads)
    expected = train(optax.chain(optax.sgd(0.1), after), params, densified(grads))
    for remedy in (optim.lazy(after), optax.chain(optim.densify(), after)):
        trees_close(train(optax.chain(optim.sgd(0.1), remedy), params, grads), expected)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.apply_every(2), optax.sgd(0.1)),
        optax.MultiSteps(optax.sgd(0.1), 2, use_grad_mean=False),
    ],
    ids=["apply_every", "MultiSteps"],
)
@pytest.mark.exhaustive
def test_lazy_refuses_an_accumulator(tx, model):
    params, grads = model
    with pytest.raises(ValueError, match=r"jaxops\.optim\.accumulate, with use_grad_mean=False"):
        train(optim.lazy(tx), params, grads)
    remedy = optim.accumulate(optim.sgd(0.1), 2, use_grad_mean=False)
    trees_close(train(remedy, params, grads), train(tx, params, densified(grads)))


@pytest.mark.exhaustive
def test_lazy_takes_an_accumulator_and_noise_on_dense_leaves(model):
    params, grads = model
    rest = optax.chain(optax.apply_every(2), optax.noisy_sgd(0.1, key=0))
    tx = optax.partition({"a": optax.sgd(0.1), "b": rest}, labels)
    trees_close(train(optim.lazy(tx), params, grads), train(tx, params, densified(grads)))


@pytest.mark.exhaustive
def test_lazy_refuses_noise_for_a_whole_table(model):
    (params, grads), tx = model, optax.noisy_sgd(0.1, key=0)
    with pytest.raises(ValueError, match=r"random numbers.*jaxops\.tree\.map.*densify"):
        train(optim.lazy(tx), params, grads)
    expected = train(tx, params, densified(grads))
    trees_close(train(optax.chain(optim.densify(), tx), params, grads), expected)
    noisy = jaxops.tree.map(lambda g: g + jax.random.normal(jax.random.key(0), g.shape), grads)
    assert (noisy["table"]["embedding"].to_dense() != grads["table"]["embedding"].to_dense()).all()


@pytest.mark.parametrize("opt", [optim.adam(0.1), optim.rowwise_adagrad(0.1)])
def test_the_state_of_a_shorter_table_names_both_heights(opt):
    g = SelectedRows([5], 6, np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"shape \(4,.*shape \(6, 2\).*optim\.grow"):
        opt.update(g, opt.init(jnp.ones((4, 2))))


@pytest.mark.parametrize("with_like", [False, True])
def test_map_params_finds_the_moments_and_not_the_stores(with_like):
    params, gradients = problem(1)
    inner = optax.chain(optim.adam(0.1), optim.stochastic_round(jax.random.key(0)))
    opt = optim.accumulate(inner, 2, like=gradients[0] if with_like else None)
    _, state = run(opt, params, gradients)
    names = {name: name for name in params}
    found = optax.tree.map_params(
        opt, lambda _, name: name, state, names, transform_non_params=lambda _: "other"
    )
    adam = found.inner_state[0][0]
    assert (adam.mu, adam.nu, found.rows, found.values) == (names, names, "other", "other")


def schedule(step):
    return jnp.array([3, 1, 2, 2])[step]


def skip_large(updates, step, params):
    return optax.skip_large_updates(updates, step, params, max_squared_norm=500.0)


@pytest.mark.parametrize(
    ("every", "options"),
    [
        (2, dict(use_grad_mean=False)),
        (2, dict(accumulator_dtype=jnp.bfloat16)),
        (schedule, {}),
        (2, dict(should_skip_update_fn=optax.skip_not_finite)),
        (schedule, dict(should_skip_update_fn=skip_large)),
    ],
    ids=["sum", "dtype", "schedule", "not finite", "large"],
)
@pytest.mark.exhaustive
def test_accumulate_has_the_options_of_multi_steps(every, options):
    params, gradients = problem(8)
    if "should_skip_update_fn" in options:
        bad = np.inf if options["should_skip_update_fn"] is optax.skip_not_finite else 100
        for i in (1, 4):
            gradients[i] = jaxops.tree.map(lambda g: g * bad, gradients[i])
    theirs = optax.MultiSteps(optax.sgd(0.1, 0.5), every, **options)
    expected, expected_state = run(theirs, params, map(densified, gradients))
    result, state = run(
        optim.accumulate(optim.sgd(0.1, 0.5), every, max_every=3, **options), params, gradients
    )
    trees_close(result, expected, 2e-2 if "accumulator_dtype" in options else 2e-5)
    assert state.mini_step == expected_state.mini_step
    assert state.values["dense"].dtype == expected_state.acc_grads["dense"].dtype


def test_a_schedule_needs_a_bound_and_may_not_pass_it_silently():
    with pytest.raises(ValueError, match="needs max_every"):
        optim.accumulate(optim.sgd(0.1), schedule)
    g = SelectedRows([1], 2, normal(np.random.default_rng(0), 1))
    opt = optim.accumulate(optim.sgd(0.1), schedule, max_every=2)
    close(run(opt, jnp.ones(2), [g, g])[0], [1, np.nan])
