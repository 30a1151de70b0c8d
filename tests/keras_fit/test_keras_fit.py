"""Everything around Keras's ``fit`` works as it does without jaxops, and sees no stale row."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import optax
import pytest
from keras import callbacks, layers
from keras.optimizers import Adam, AdamW
from keras_models import (
    BATCH,
    HEIGHT,
    agrees_with_keras,
    assert_same_movement,
    compiled,
    data,
    fit,
    plain,
    usual,
)

import jaxops
from jaxops.keras.step import SparseStep, State
from passes import first_by_default
from step_cost import TALL, passes_over_the_table


def adamw():
    """A row that lags is far from its value: it misses momentum, and strong weight decay."""
    return AdamW(0.02, 0.5)


def test_metrics_weights_validation_and_the_usual_layers():
    def train(model):
        history = fit(model, class_weight={0: 1.0, 1: 3.0}, validation_data=data(40, seed=1))
        return history, model.evaluate(*data(), verbose=0), model.predict(data()[0], verbose=0)

    agrees_with_keras(usual, adamw, train, metrics=["mae"], weighted_metrics=["mse"])


class Tagger(keras.Model):
    """It is not built before ``fit``, its output has a mask, and it adds a loss."""

    def __init__(self):
        super().__init__()
        self.items, self.head = layers.Embedding(HEIGHT, 4, mask_zero=True), layers.Dense(1)

    def call(self, ids):
        x = self.items(ids)
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return self.head(x)


@pytest.mark.exhaustive
def test_a_subclassed_model_with_a_masked_output():
    ids = data()[0]

    def train(model):
        keras.utils.set_random_seed(0)
        return model.fit(ids, ids[..., None] % 2.0, BATCH, 2, verbose=0, shuffle=False).history

    agrees_with_keras(Tagger, adamw, train, metrics=["mae"])
    for optimizer in (adamw(), jaxops.optim.adam(0.02)):
        first, last = train(compiled(Tagger, optimizer, sparse=True))["loss"]
        assert last < first


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return *data(BATCH, seed=index), np.linspace(0.5, 2, BATCH, dtype=np.float32)


def generated():
    yield from (Batches()[i] for i in range(7))


WAYS = {
    "several steps at once": lambda model: fit(model, batch_size=12),
    "dataset": lambda model: model.fit(Batches(), epochs=2, shuffle=False, verbose=0).history,
    "generator": lambda m: m.fit(generated(), steps_per_epoch=6, shuffle=False, verbose=0).history,
    "train_on_batch": lambda model: [model.train_on_batch(*x) for x in generated()],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WAYS)
def test_ways_to_feed_it(name):
    steps = 3 if name == "several steps at once" else 1
    agrees_with_keras(plain, adamw, WAYS[name], steps_per_execution=steps)


class Reading(callbacks.Callback):
    """In the middle of an epoch, reads the weights, and later overwrites them."""

    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        if batch == 5:
            self.seen.append(self.model.predict(data(seed=2)[0], verbose=0))
            self.kept = self.model.get_weights()
        if batch == 10:
            self.model.set_weights(self.kept)


def test_callbacks():
    def train(model):
        own = [
            callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, mode="max"),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.EarlyStopping("loss", patience=2, mode="max", restore_best_weights=True),
            Reading(),
        ]
        history = fit(model, epochs=9, callbacks=own)
        assert len(history["loss"]) == 3
        return history, own[-1].seen, fit(model, epochs=1)

    agrees_with_keras(plain, adamw, train)


class Interrupting(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (1, 9):
            raise KeyboardInterrupt


@pytest.mark.exhaustive
def test_an_interrupt_leaves_current_weights_and_a_backup_resumes(tmp_path):
    def train(model):
        folder = tmp_path / str(id(model))
        saving = callbacks.ModelCheckpoint(folder / "last.keras", save_freq=7)
        with pytest.raises(KeyboardInterrupt):
            fit(model, callbacks=[callbacks.BackupAndRestore(folder / "b"), saving, Interrupting()])
        seen = [x.get_weights()[0] for x in (model, keras.saving.load_model(saving.filepath))]
        return seen, fit(model, callbacks=[callbacks.BackupAndRestore(folder / "b")])

    agrees_with_keras(plain, adamw, train)


@pytest.fixture
def ctrl_c_interrupts():
    """A process that a shell started in the background ignores Ctrl-C."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.exhaustive
def test_ctrl_c_inside_a_step_loses_no_weights(monkeypatch, ctrl_c_interrupts):
    make, calls = keras.Model.make_train_function, []

    def make_interrupted(model, force=False):
        make(model, force)
        step = model.train_function

        def interrupted(*args):
            calls.append(step(*args))
            if len(calls) == 9:
                signal.raise_signal(signal.SIGINT)
            return calls[-1]

        model.train_function = interrupted

    ours, theirs = (compiled(plain, adamw(), sparse=x) for x in (True, False))
    start = ours.get_weights()
    fit(theirs, epochs=1, steps_per_epoch=9)
    monkeypatch.setattr(keras.Model, "make_train_function", make_interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(ours)
    assert_same_movement(ours.get_weights(), theirs.get_weights(), start)


def breaking_off():
    yield from generated()
    raise OSError


class Syncing(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.get_weights()


FAILURES = {
    "data, after a callback": lambda model: model.fit(
        breaking_off(), callbacks=[Syncing()], shuffle=False, verbose=0
    ),
    "validation": lambda model: fit(model, validation_data=(np.ones((8, 5), "int32"), np.ones(8))),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_just_after_catching_up_loses_no_weights(name):
    def train(model):
        with pytest.raises((OSError, ValueError)):
            FAILURES[name](model)
        return model.evaluate(*data(), verbose=0)

    agrees_with_keras(plain, adamw, train)


def test_an_error_in_the_first_step_names_the_weight_and_loses_none():
    model = compiled(plain, optax.adam(0.1), sparse=True)
    start = model.get_weights()
    with pytest.raises(TypeError, match=r"params\[0\] is the weight .*items/embeddings"):
        fit(model)
    np.testing.assert_equal(model.get_weights(), start)


class OwnLoss(Tagger):
    strength = 1.0

    def __init__(self):
        super().__init__()
        self.size = keras.metrics.Mean(name="size")

    @property
    def metrics(self):
        return [self.size]

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        self.size.update_state(y_pred**2)
        return self.strength * keras.ops.mean((y_pred[:, 0] - y) ** 2)


@pytest.mark.exhaustive
def test_a_model_s_own_loss_and_metrics_and_tracing_it_again():
    def train(model):
        before = fit(model)
        model.strength, model.optimizer.weight_decay = 0.0, 2.0
        model.make_train_function(force=True)
        return before, fit(model)

    agrees_with_keras(OwnLoss, adamw, train, loss=None)


WITHOUT_JAXOPS = """
import sys
sys.modules["jaxops"] = None
import keras, numpy as np
for path in sys.argv[1:]:
    np.save(path + ".npy", keras.saving.load_model(path).predict(np.arange(30).reshape(10, 3)))
"""


@pytest.mark.exhaustive
def test_a_saved_model_predicts_without_jaxops_and_resumes_with_it(tmp_path):
    optimizers = adamw(), jaxops.optim.adam(0.01, catch_up=True)
    models = {
        tmp_path / f"{i}.keras": compiled(plain, x, sparse=True) for i, x in enumerate(optimizers)
    }
    for path, model in models.items():
        fit(model, epochs=1)
        model.save(path)
    subprocess.run([sys.executable, "-c", WITHOUT_JAXOPS, *models], check=True, cwd=tmp_path)
    for path, model in models.items():
        expected = model.predict(np.arange(30).reshape(10, 3), verbose=0)
        np.testing.assert_allclose(np.load(f"{path}.npy"), expected, atol=1e-6)

    resumed, theirs = (
        keras.saving.load_model(next(iter(models))),
        compiled(plain, adamw(), sparse=False),
    )
    jaxops.keras.compile(resumed, resumed.optimizer, loss="mse")
    start = theirs.get_weights()
    fit(resumed, epochs=1)
    fit(theirs, epochs=2)
    assert_same_movement(resumed.get_weights(), theirs.get_weights(), start)


@pytest.mark.exhaustive
def test_compiling_again_either_way():
    def train(model):
        is_ours = "train_step" in vars(model)
        fit(model, epochs=1)
        model.compile(Adam(0.01), "mse")
        assert "train_step" not in vars(model)
        fit(model, epochs=1)
        model.layers[-1].trainable = False
        for _ in range(2):
            (jaxops.keras.compile if is_ours else keras.Model.compile)(model, adamw(), loss="mse")
        return fit(model, epochs=1)

    agrees_with_keras(plain, adamw, train)


COSTS = {
    "adamw": lambda: AdamW(clipnorm=1.0),
    "sgd": lambda: keras.optimizers.SGD(clipvalue=1.0),
    "rmsprop": lambda: keras.optimizers.RMSprop(momentum=0.9, weight_decay=0.1),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(Adam()),
}


@pytest.mark.parametrize("name", first_by_default(COSTS))
def test_a_step_costs_its_batch(name):
    ids = keras.Input((3,), dtype="int32")
    x = layers.Add()([layers.Embedding(TALL, 2, trainable=x)(ids) for x in (True, False)])
    model = keras.Model(ids, layers.Dense(1)(layers.Flatten()(x)))
    jaxops.keras.compile(model, COSTS[name](), loss="mse")
    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    lists = [[v.value for v in own] for own in (*groups, model.metrics_variables)]
    step = SparseStep(model, "auto")
    state = State(*lists, jax.eval_shape(step.first_private_state, lists[0], lists[2]))
    lowered = jax.jit(step.train, donate_argnums=0).lower(state, data(BATCH))
    assert not passes_over_the_table(lowered.compile())


class Scaled(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((HEIGHT, 4), name="embeddings")

    def call(self, ids):
        return keras.ops.take(self.table * 2.0, ids, axis=0)


def scaled():
    return keras.Sequential(
        [keras.Input((3,), dtype="int32"), Scaled(name="items"), layers.Flatten(), layers.Dense(1)]
    )


DENSE = {
    "weight_decay": lambda: plain(embeddings_regularizer="l2"),
    "constraint": lambda: plain(embeddings_constraint=keras.constraints.MaxNorm(0.1, axis=1)),
    "can make it sparse": scaled,
}


@pytest.mark.parametrize("remedy", first_by_default(DENSE))
def test_a_dense_table_is_right_and_gets_one_warning(remedy):
    with pytest.warns(UserWarning, match=f"layer 'items'.*{remedy}") as caught:
        agrees_with_keras(DENSE[remedy], adamw, lambda model: fit(model, batch_size=12))
    assert len(caught) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("build", "wish"), [(DENSE["weight_decay"], False), (scaled, True)])
def test_the_remedies_end_the_warning(build, wish):
    model = build()
    jaxops.keras.compile(model, "sgd", loss="mse", sparse={model.weights[0].path: wish})
    assert np.isfinite(fit(model)["loss"]).all()
    jaxops.keras.compile(model, "sgd", loss="mse", sparse={"typo": wish})
    with pytest.raises(ValueError, match="typo"):
        fit(model)


def test_refusals():
    class Custom(Tagger):
        def train_step(self, state, data):
            return super().train_step(state, data)

    with pytest.raises(TypeError, match=r"Custom has its own.*compute_loss"):
        jaxops.keras.compile(Custom(), "sgd", loss="mse")
    with pytest.raises(ValueError, match="run_eagerly"):
        compiled(plain, "sgd", sparse=True, run_eagerly=True)
    accumulating = jaxops.optim.accumulate(jaxops.optim.sgd(0.1), 2)
    with pytest.raises(ValueError, match="steps_per_execution=1"):
        fit(compiled(plain, accumulating, sparse=True, steps_per_execution=2))
    with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match="distribution"):
        compiled(plain, "sgd", sparse=True)


@pytest.mark.exhaustive
def test_the_manual_s_code_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / "keras.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    losses = names["history"].history["loss"]
    assert losses[-1] < losses[0]
