"""The arithmetic that an optimizer does on each row, in a form that any backend can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._base.compat import primitives

Arrays = tuple[jax.Array, ...]
SourceKind = Literal["grad", "state", "read", "shared", "constant", "step"]

# For each primitive that names its result's shape, the parameter that does.
SHAPE_PARAMS = {primitives.broadcast_in_dim_p: "shape", primitives.reshape_p: "new_sizes"}


class Source(NamedTuple):
    """Where a value comes from: an operand, a constant, or an earlier step."""

    kind: SourceKind
    number: int = 0


class Step(NamedTuple):
    """One primitive. None stands for broadcasting a scalar to the shape of the gradient."""

    primitive: Primitive | None
    sources: tuple[Source, ...]
    params: tuple[tuple[str, Any], ...] = ()


def bind(primitive: Primitive, *operands: ArrayLike, **params: Any) -> jax.Array:
    return primitive.bind(*operands, **params)


@dataclass(frozen=True)
class RowProgram:
    """A function of any number of rows. Equal programs compare equal, so none compiles twice.

    Attributes:
        steps: The primitives to apply, in order.
        constants: The dtype and bytes of each scalar constant.
        results: The update, then the new value of each state.
        update_dtype: The dtype of the update.
        elementwise: Whether each element of a row is computed from the same element alone.
    """

    steps: tuple[Step, ...]
    constants: tuple[tuple[np.dtype, bytes], ...]
    results: tuple[Source, ...]
    update_dtype: np.dtype
    elementwise: bool

    def __call__(
        self,
        grad: jax.Array,
        state: Sequence[jax.Array],
        read: Sequence[jax.Array],
        shared: Sequence[jax.Array],
        apply: Callable[..., jax.Array] = bind,
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The update and new state of these rows. ``read`` has rows too; ``shared`` has none."""
        constants = [np.frombuffer(data, dtype).reshape(()) for dtype, data in self.constants]
        steps: list[jax.Array] = []
        values: dict[str, Sequence[Any]] = dict(
            grad=[grad], state=state, read=read, shared=shared, constant=constants, step=steps
        )
        for primitive, sources, fixed in self.steps:
            operands, params = [values[kind][number] for kind, number in sources], dict(fixed)
            if primitive is None:
                steps.append(jnp.broadcast_to(operands[0], grad.shape))
                continue
            if name := SHAPE_PARAMS.get(primitive):
                params[name] = (grad.shape[0], *params[name][1:])
            steps.append(apply(primitive, *operands, **params))
        update, *fresh = (values[kind][number] for kind, number in self.results)
        return update, [new.astype(old.dtype) for new, old in zip(fresh, state)]

    @property
    def update_reads_gradient(self) -> bool:
        """Whether the update is computed from the gradient, which that of a frozen table is not."""
        derived = {Source("grad")}
        for number, step in enumerate(self.steps):
            if not derived.isdisjoint(step.sources):
                derived.add(Source("step", number))
        return self.results[0] in derived

    @property
    def only_changes_state(self) -> bool:
        """Whether the gradient is passed on as the update, and enters nothing else."""
        read = {*self.results[1:], *(x for step in self.steps for x in step.sources)}
        return self.results[0] == Source("grad") and Source("grad") not in read

    def __repr__(self) -> str:
        return f"RowProgram({len(self.steps)} steps)"
