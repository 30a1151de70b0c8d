"""Keras's optimizers give Keras's own result, and those of jaxops give that of `make_step`."""

import jax
import keras
import numpy as np
import optax
import pytest
from keras.optimizers import SGD, Adagrad, Adam, AdamW, LossScaleOptimizer, RMSprop, schedules
from keras_models import (
    BATCH,
    agrees_with_keras,
    assert_same_movement,
    compiled,
    data,
    fit,
    plain,
    usual,
)

import jaxops
from jaxops import optim
from passes import first_by_default


def warm_up():
    return schedules.CosineDecay(1e-4, 20, warmup_target=0.02, warmup_steps=8)


def steps_down():
    return schedules.PiecewiseConstantDecay([10, 20], [0.1, 0.01, 0.2])


def sparing(optimizer, name):
    optimizer.exclude_from_weight_decay(var_names=[name])
    return optimizer


OPTIMIZERS = {
    "adamw, warm-up": lambda: sparing(AdamW(warm_up(), 0.5, global_clipnorm=0.5), "bias"),
    "sgd, momentum, decay": lambda: SGD(steps_down(), momentum=0.9, weight_decay=0.1),
    "adam": lambda: "adam",
    "adam, large epsilon": lambda: Adam(0.01, 0.8, 0.95, epsilon=1e-3, clipvalue=0.01),
    "adamw, table spared": lambda: sparing(AdamW(0.01, 1.0, clipnorm=0.05), "embeddings"),
    "sgd": lambda: SGD(0.1, loss_scale_factor=64.0),
    "sgd, decay": lambda: SGD(steps_down(), weight_decay=0.1),
    "sgd, nesterov": lambda: SGD(warm_up(), momentum=0.9, nesterov=True),
    "adagrad": lambda: Adagrad(lambda: 0.1, 0.0),
    "adagrad, decay": lambda: Adagrad(warm_up(), weight_decay=1.0),
    "rmsprop": lambda: "rmsprop",
    "rmsprop, all": lambda: RMSprop(warm_up(), momentum=0.8, centered=True, weight_decay=0.5),
}


@pytest.mark.parametrize("name", first_by_default(OPTIMIZERS, 2))
def test_the_weights_and_the_optimizer_s_variables_are_keras_s(name):
    ours, theirs = agrees_with_keras(plain, OPTIMIZERS[name], share=0.003)
    for a, b in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=0.01 * np.abs(b).max())


@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy, request):
    keras.config.set_dtype_policy(policy)
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    agrees_with_keras(plain, lambda: SGD(0.02, momentum=0.9), share=0.03)


@pytest.mark.exhaustive
def test_loss_scaling_skips_the_steps_that_keras_skips():
    def train(model):
        ids, labels = data()
        labels[5 * BATCH] = np.inf
        model.fit(ids, labels, batch_size=BATCH, epochs=2, shuffle=False, verbose=0)
        return model.evaluate(*data(), verbose=0)

    def optimizer():
        return LossScaleOptimizer(AdamW(0.01, 0.5), dynamic_growth_steps=3)

    ours, theirs = (model.optimizer for model in agrees_with_keras(plain, optimizer, train))
    assert ours.iterations.numpy() == theirs.iterations.numpy() == 30
    assert ours.dynamic_scale.numpy() == theirs.dynamic_scale.numpy()


OURS = {
    "caught up": lambda: optim.adamw(0.01, weight_decay=0.5, catch_up=True),
    "lazy": lambda: optax.chain(optim.clip_by_global_norm(1.0), optim.rowwise_adagrad(0.1)),
    "accumulate": lambda: optim.accumulate(optim.adam(0.01, catch_up=True), 3),
}


@pytest.mark.parametrize("name", first_by_default(OURS))
def test_an_optimizer_of_jaxops_trains_and_resumes_as_in_make_step(name, tmp_path):
    model, path = compiled(plain, OURS[name](), sparse=True), tmp_path / "model.keras"
    start = model.get_weights()
    fit(model, epochs=1)
    model.save(path)
    resumed = keras.saving.load_model(path)
    jaxops.keras.compile(resumed, OURS[name](), loss="mse")
    resumed.load_weights(path)
    fit(resumed, epochs=1)

    def loss(params, ids, labels):
        return ((params[0][ids].reshape(len(ids), -1) @ params[1] + params[2] - labels) ** 2).mean()

    opt, params = OURS[name](), jax.tree.map(jax.numpy.array, start)
    step, state = jaxops.make_step(loss, opt), opt.init(params)
    for batch in 2 * list(zip(*(np.split(x, 16) for x in data()))):
        params, state, _ = step(params, state, *batch)
    if name != "lazy":
        params, _ = optim.catch_up(params, state)
    assert_same_movement(resumed.get_weights(), params, start, 0.003)
    assert resumed.optimizer.iterations.numpy() == 32

    jaxops.keras.compile(resumed, optim.sgd(0.1), loss="mse")
    with pytest.warns(UserWarning, match="state of another optimizer"):
        resumed.load_weights(path)


@pytest.mark.exhaustive
def test_a_callback_sets_an_injected_learning_rate_and_is_refused_any_other():
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    models = [
        compiled(plain, optax.inject_hyperparams(optim.sgd)(0.2), sparse=True),
        compiled(plain, SGD(0.2), sparse=False),
    ]
    start = models[0].get_weights()
    for model in models:
        fit(model, callbacks=[halving])
    assert_same_movement(*(model.get_weights() for model in models), start)
    with pytest.raises(ValueError, match="inject_hyperparams"):
        fit(compiled(plain, optim.sgd(0.2), sparse=True), callbacks=[halving])


@pytest.mark.exhaustive
def test_a_sixteen_bit_table_needs_an_optimizer_of_jaxops():
    def build():
        return plain(dtype="bfloat16")

    with pytest.raises(ValueError, match="items/embeddings has the dtype bfloat16"):
        fit(compiled(build, "adam", sparse=True))
    losses = fit(compiled(build, optim.adam(0.03, catch_up=True), sparse=True), epochs=4)["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("optimizer", "error", "cause"),
    [
        (lambda: Adam(amsgrad=True), ValueError, "Adam with amsgrad"),
        (lambda: LossScaleOptimizer(SGD(use_ema=True)), ValueError, "SGD with use_ema"),
        (lambda: Adam(gradient_accumulation_steps=2), ValueError, "gradient_accumulation_steps"),
        (lambda: Adam(beta_2=0.8), ValueError, "beta_1 below"),
        (lambda: "lion", TypeError, "got Lion"),
        (lambda: type("Mine", (Adam,), {})(), TypeError, "got Mine"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(optimizer, error, cause):
    with pytest.raises(error, match=cause):
        compiled(usual, optimizer(), sparse=True)
