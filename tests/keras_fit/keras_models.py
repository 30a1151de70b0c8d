"""Small Keras models and data, and training them twice: by Keras alone, and through jaxops."""

import keras
import numpy as np
from keras import layers

import jaxops

HEIGHT, BATCH = 300, 8


def data(count=16 * BATCH, seed=0):
    """Some ids are in most batches, and many in none. Zero is padding."""
    rng = np.random.default_rng(seed)
    ids = (HEIGHT * rng.random((count, 3)) ** 3).astype(np.int32)
    ids[::3, -1] = 0
    return ids, (ids[:, :1] % 2).astype(np.float32)


def plain(**options):
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(HEIGHT, 4, name="items", **options),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


def usual():
    """A Functional model with masking, a frozen table, a norm, an activation and dropout."""
    ids = keras.Input((3,), dtype="int32")
    tables = (
        layers.Embedding(HEIGHT, 4, mask_zero=True, name="items"),
        layers.Embedding(HEIGHT, 2, trainable=False, name="frozen"),
    )
    x = layers.Concatenate()([layers.GlobalAveragePooling1D()(table(ids)) for table in tables])
    x = layers.BatchNormalization()(layers.Dense(8, use_bias=False)(x))
    x = layers.Dropout(0.25, seed=1)(layers.Activation("gelu")(x))
    return keras.Model(ids, layers.Dense(1)(x))


def compiled(build, optimizer, *, sparse, **options):
    """A model with the same first weights each time, compiled by jaxops if ``sparse``."""
    keras.utils.set_random_seed(0)
    model, options = build(), {"loss": "mse", **options}
    if sparse:
        jaxops.keras.compile(model, optimizer, **options)
    else:
        model.compile(optimizer, **options)
    return model


def fit(model, **options):
    options = {"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    return model.fit(*data(), **options).history


def assert_same_movement(ours, theirs, start, share=0.01):
    """Each weight is within a ``share`` of the largest distance that Keras moved its elements."""
    assert any(np.any(b != first) for b, first in zip(theirs, start))
    for a, b, first in zip(ours, theirs, start, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=share * np.abs(b - first).max())


def agrees_with_keras(build, make_optimizer, train=fit, share=0.01, **options):
    """``train`` returns the same numbers both ways, and leaves the same weights."""
    models = [compiled(build, make_optimizer(), sparse=x, **options) for x in (True, False)]
    for model in models:
        if not model.built:
            keras.utils.set_random_seed(0)
            model(data()[0])
    start = models[0].get_weights()
    ours, theirs = map(train, models)
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=share, atol=1e-4), ours, theirs
    )
    assert_same_movement(*(model.get_weights() for model in models), start, share)
    return models
