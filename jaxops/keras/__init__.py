"""Sparse gradients in Keras's ``fit``. Keras is imported only when `compile` is called."""

from collections.abc import Mapping

from jaxops._jax.pytrees import PyTree

__all__ = ["compile"]


def compile(
    model: PyTree,
    optimizer: PyTree,
    *,
    sparse: bool | str | Mapping[str, bool | str] = "auto",
    **options: PyTree,
) -> None:
    """``model.compile``, after which a step of ``fit`` costs only the table rows that it reads.

    With one of Keras's optimizers, the weights are those that Keras's own ``fit`` gives. During an
    epoch, a row that no batch reads waits for its updates. Every row is brought up to date whenever
    Keras hands out the weights: at the end of an epoch, after an error or an interrupt, and when a
    callback reads ``self.model``. A later ``model.compile`` returns the model to Keras's own step.

    Args:
        model: A Sequential, Functional or subclassed model, on Keras's JAX backend.
        optimizer: Keras's ``SGD``, ``Adagrad``, ``RMSprop``, ``Adam`` or ``AdamW``, as an object or
            by name, and alone or in a ``LossScaleOptimizer``. Or an optimizer of `jaxops.optim`.
        sparse: As for `jaxops.grad`, for all the weights, or as a dictionary from the ``path`` of
            some weights, such as ``{"embedding/embeddings": True}``.
        **options: The other arguments of ``model.compile``, such as ``loss`` and ``metrics``.

    Raises:
        TypeError: If the model has a ``train_step`` of its own, or the optimizer is of another
            class.
        ValueError: If the optimizer has a setting whose result cannot be matched, such as
            ``amsgrad``, ``use_ema`` or ``gradient_accumulation_steps``. Also if the step is not
            jitted, if Keras runs on another backend or with NNX, or under ``keras.distribution``.

    Warns:
        UserWarning: From ``fit``, once for each table whose gradient turns out dense.

    Example:
        >>> import keras  # with KERAS_BACKEND=jax
        >>> model = keras.Sequential([keras.layers.Embedding(3, 1, embeddings_initializer="ones")])
        >>> jaxops.keras.compile(model, keras.optimizers.SGD(0.25), loss="mse")
        >>> history = model.fit(np.int32([2]), np.float32([0]), verbose=0)
        >>> print(model.get_weights()[0].ravel())
        [1.  1.  0.5]
    """
    from jaxops.keras.hooks import compile_with_hooks

    compile_with_hooks(model, optimizer, sparse, options)
