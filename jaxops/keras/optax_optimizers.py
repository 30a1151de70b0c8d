"""An optax transformation in the place of a Keras optimizer."""

import warnings
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from jaxops._jax.pytrees import PyTree
from jaxops.keras.own_optimizers import check_weight_count
from jaxops.optim._trees import states_within

_INJECTED: Sequence[PyTree] = (optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState)


@dataclass
class _Held:
    """Keras would replace the lists and dictionaries in an attribute by classes of its own."""

    tx: optax.GradientTransformationExtraArgs
    state: PyTree = None
    weight_count: int = 0
    # Brings `state` up to date in the middle of an epoch.
    sync: Callable[[], None] = lambda: None


class OptaxOptimizer(keras.optimizers.Optimizer):
    """What ``model.optimizer`` is for an optax transformation. Saving the weights saves its state.

    The state is not in Keras variables, because that of `accumulate` changes its shape.
    """

    def __init__(self, tx: optax.GradientTransformation) -> None:
        super().__init__(learning_rate=0.0, name="optax")
        self.held = _Held(optax.with_extra_args_support(tx))

    def build(self, variables: Sequence[PyTree]) -> None:
        if not self.built:
            super().build(variables)
            self.held.weight_count = len(variables)
            # Under jit, every array gets a buffer of its own, as donation requires.
            self.held.state = jax.jit(self.held.tx.init)([v.value for v in variables])

    def apply(self, grads: PyTree, trainable_variables: PyTree = None) -> None:
        raise TypeError(
            "An optimizer of jaxops.optim needs jaxops.keras.compile, not model.compile"
        )

    @property
    def learning_rate(self) -> jax.Array:
        return self._hyperparameters()["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        own = self._hyperparameters()
        own["learning_rate"] = jnp.full_like(own["learning_rate"], value)

    def _hyperparameters(self) -> MutableMapping[str, jax.Array]:
        self.held.sync()
        found = [
            own.hyperparams
            for kind in _INJECTED
            for own in states_within(self.held.state, kind)
            if "learning_rate" in own.hyperparams.keys() - getattr(own, "hyperparams_states", ())
        ]
        if len(found) != 1:
            raise ValueError(
                "A callback can read or set the learning rate of an optimizer of jaxops.optim only "
                "if optax.inject_hyperparams holds exactly one learning_rate, which is a number. "
                "Wrap the optimizer in that, or use one of Keras's own optimizers."
            )
        return found[0]

    def save_own_variables(self, store: PyTree) -> None:
        store["iterations"] = self.iterations.numpy()
        for i, leaf in enumerate(jax.tree.leaves(self.held.state)):
            store[str(i)] = np.asarray(leaf)

    def load_own_variables(self, store: PyTree) -> None:
        if not store.keys():
            return
        if not self.built:
            raise ValueError(
                "To load the state of an optimizer of jaxops.optim, build the model before you "
                "call jaxops.keras.compile."
            )
        leaves, tree = jax.tree.flatten(self.held.state)
        names = [str(i) for i in range(len(leaves))]
        # A scalar may take any shape, as the storage of `accumulate` does at the first update.
        if set(store.keys()) != {"iterations", *names} or any(
            like.ndim and store[name].shape != like.shape for name, like in zip(names, leaves)
        ):
            warnings.warn(
                "The file holds the state of another optimizer than the one that was given to "
                "jaxops.keras.compile, so only the weights are loaded.",
                stacklevel=2,
            )
            return
        self.iterations.assign(store["iterations"])
        self.held.state = jax.tree.unflatten(tree, [jnp.array(store[name][()]) for name in names])


class OptaxStep:
    """The interface of `OwnOptimizerStep`. The whole state of the transformation is private."""

    def __init__(self, optimizer: OptaxOptimizer, variables: Sequence[PyTree]) -> None:
        check_weight_count(optimizer.held.weight_count, len(variables))
        self.tx = optimizer.held.tx

    def read(self, params: PyTree, private: PyTree) -> PyTree:
        return private

    def write(self, state: PyTree) -> PyTree:
        return state
