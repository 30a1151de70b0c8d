"""Keras's ``fit`` on a table of a million rows, with Keras's own step and with that of jaxops.

Each run is a fresh process. The first batch is timed from the call of ``fit``, so it includes
building the optimizer and compiling. An epoch includes catching every row up at its end.
"""

import os
import time

import jax
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized

HEIGHT, BATCH, STEPS, REPEATS = sized((1_000_000, 256, 200, 2), tiny=(1000, 8, 2, 1))
CASES = [("adam", 64), ("adam", 16), ("adamw", 32), ("rmsprop", 32), ("adagrad", 32), ("sgd", 32)]
CASES = sized(CASES, tiny=CASES[:1])


def timed_fit(optimizer, width, is_sparse, epochs, steps):
    """The seconds to the end of the first batch and of each epoch, and the last loss."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8,), dtype="int32"),
            layers.Embedding(HEIGHT, width),
            layers.GlobalAveragePooling1D(),
            layers.Dense(64, activation="relu"),
            layers.LayerNormalization(),
            layers.Dropout(0.1),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    ids = measure.zipf_ids(np.random.default_rng(0), HEIGHT, (steps * BATCH, 8))
    jax.block_until_ready([v.value for v in model.variables])
    ends = []

    class Timing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if not ends:
                float(logs["loss"])
                ends.append(time.perf_counter())

        def on_epoch_end(self, epoch, logs):
            jax.block_until_ready([v.value for v in self.model.variables])
            ends.append(time.perf_counter())

    start = time.perf_counter()
    compile_ = jaxops.keras.compile if is_sparse else keras.Model.compile
    compile_(model, optimizer, loss="binary_crossentropy", metrics=["accuracy"])
    history = model.fit(ids, ids[:, 0] % 2, BATCH, epochs, 0, [Timing()], shuffle=False).history
    return [end - start for end in ends], history["loss"][-1]


def main():
    rows, goals = [], []
    for case in CASES:
        first, epoch, whole, loss = {}, {}, {}, {}
        for is_sparse in (False, True):
            ends, loss[is_sparse] = measure.in_fresh_process(timed_fit, *case, is_sparse, 2, STEPS)
            starts = (
                measure.in_fresh_process(timed_fit, *case, is_sparse, 1, 1)[0][0]
                for _ in range(REPEATS - 1)
            )
            first[is_sparse] = min([ends[0], *starts])
            epoch[is_sparse], whole[is_sparse] = ends[2] - ends[1], ends[2]
        assert abs(loss[True] / loss[False] - 1) < 0.01, loss
        name = "{}, width {}".format(*case)
        rows.append([name, *first.values(), *epoch.values(), *whole.values()])
        goals += [
            target(f"{name}: Keras's epoch over ours", epoch[False] / epoch[True], at_least=10),
            target(f"{name}: first batch over Keras's", first[True] / first[False], at_most=1.5),
        ]
    columns = ["First batch", f"Second epoch of {STEPS} steps", "Both epochs"]
    header = [f"{column}, {who} (s)" for column in columns for who in ("Keras", "jaxops")]
    measure.table("Keras's fit", ["", *header], rows)
    measure.targets(goals)
