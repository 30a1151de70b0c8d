"""A primitive together with its rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.primitives.core import backend, batching
from jaxops.primitives.core.dispatch import Implementation

Rule = Callable[..., PyTree]
Params = Mapping[str, object]


@dataclass(frozen=True)
class Call:
    """The parameter that all our primitives share.

    Attributes:
        operands: The pytree structure of the operands, which are bound flat.
        backend: The user's choice when the call was traced. It is a parameter so that no cache
            can outlive it.
        levels: Which operands each enclosing ``vmap`` maps.
        eager: Whether the call is being compiled on its own, outside ``jit``.
    """

    operands: TreeDef
    backend: str
    levels: batching.Levels
    eager: bool = False

    def flat(self, rule: Rule, params: Params) -> Callable[..., list[Any]]:
        """``rule`` as a function from flat operands to flat results."""

        def call(*leaves: object) -> list[object]:
            with backend.choice(self.backend):
                return jax.tree.leaves(rule(*self.operands.unflatten(leaves), **params))

        return call

    def __str__(self) -> str:
        return f"{self.backend}{f' mapped={self.levels}' if self.levels else ''}"

    __repr__ = __str__


@dataclass(frozen=True)
class Operator:
    """A primitive and its rules. Calling it binds the primitive.

    An operand is an array, None, or a tuple of those. Every rule is written for one example, and
    takes the operands by position and the hashable parameters by keyword.

    Attributes:
        abstract_eval: Checks the operand types and returns the result type, or a tuple of them.
        implementations: The ways to run it, the preferred one first. The last always applies.
        linear: The positions of the operands in which the operator is jointly linear. The JVP
            then binds the same primitive on their tangents.
        tangent_params: Parameters to override in that JVP.
        transpose: ``(cotangent, *operands)`` to one cotangent or None for each operand.
        reference: A differentiable function equal to the operator. It supplies the derivatives
            that ``linear`` and ``transpose`` do not.
        batch: ``(mapped, *operands)`` to the result, for batchings that the plain primitive
            already covers, else None. Batch axes are in front; ``mapped`` says who has one.
        shard: ``(local, mesh, *operands)`` to the result on an explicit mesh, where ``local`` runs
            an implementation on one shard. If it is absent or returns None, XLA partitions its
            own lowering.
    """

    primitive: Primitive
    abstract_eval: Rule
    implementations: tuple[Implementation, ...]
    linear: tuple[int, ...] = ()
    tangent_params: tuple[tuple[str, object], ...] = ()
    transpose: Rule | None = None
    reference: Rule | None = None
    batch: Rule | None = None
    shard: Rule | None = None

    def __call__(self, *operands: PyTree, **params: object) -> PyTree:
        leaves, tree = jax.tree.flatten(operands)
        # Operands that vary over different shard_map axes would pass here and fail in grad.
        if jax.sharding.get_abstract_mesh().manual_axes:
            axes = sharding.varying(leaves)
            leaves = [sharding.vary_over(x, axes) for x in leaves]
        if jax.sharding.get_abstract_mesh().explicit_axes:
            leaves = [sharding.without_reduced(x) for x in leaves]
        call = Call(tree, backend.choice.value, ())
        results = self.primitive.bind(*leaves, call=call, **params)
        return results[0] if len(results) == 1 else tuple(results)

    def result_types(
        self, avals: Sequence[ShapedArray], call: Call, params: Params
    ) -> list[ShapedArray]:
        """The types of the flat results, with the batch axes of the enclosing ``vmap`` calls."""
        return batching.result_types(call.flat(self.abstract_eval, params), call.levels, avals)
