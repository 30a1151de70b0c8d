"""The arithmetic that an optimizer does on each row, in a form that any backend can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._base import rounding
from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.rounding import Places
from jaxops._jax import primitives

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
        rounds: Whether results are rounded stochastically to the 16 bits that they are stored in.
            The last shared operand is then the seed.
    """

    steps: tuple[Step, ...]
    constants: tuple[tuple[np.dtype, bytes], ...]
    results: tuple[Source, ...]
    update_dtype: np.dtype
    elementwise: bool
    rounds: bool

    @classmethod
    def adding(cls, dtype: np.dtype) -> "RowProgram":
        """Adds a gradient of ``dtype`` to its one state, which is a 16-bit table."""
        (widen,) = jax.make_jaxpr(jnp.float32)(jax.ShapeDtypeStruct((), jnp.float16)).eqns
        steps = (
            Step(widen.primitive, (Source("state"),), tuple(sorted(widen.params.items()))),
            Step(lax.add_p, (Source("step", 0), Source("grad"))),
        )
        return cls(steps, (), (Source("grad"), Source("step", 1)), dtype, True, rounds=True)

    def __call__(
        self,
        grad: jax.Array,
        state: Sequence[jax.Array],
        read: Sequence[jax.Array],
        shared: Sequence[jax.Array],
        places: Places,
        apply: Callable[..., jax.Array] = bind,
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The update and new state of these rows. ``read`` has rows too; ``shared`` has none.

        The steps get a 16-bit gradient as float32, so its sums need never have been rounded.
        """
        grad = grad.astype(accumulator_dtype(grad.dtype))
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

        def stored(number: int, dtype: np.dtype) -> jax.Array:
            source = self.results[number]
            x = values[source.kind][source.number]
            is_cut = is_narrow_float(dtype) and x.dtype != dtype and source.kind == "step"
            if not (self.rounds and is_cut and x.shape == grad.shape):
                return x.astype(dtype)
            bits = rounding.random_bits(shared[-1] + number, places)
            return rounding.round_stochastically(x, dtype, bits)

        fresh = [stored(number, old.dtype) for number, old in enumerate(state, 1)]
        return stored(0, self.update_dtype), fresh

    @property
    def update_reads_gradient(self) -> bool:
        """Whether the update is computed from the gradient, which that of a frozen table is not."""
        derived = {Source("grad")}
        for number, step in enumerate(self.steps):
            if not derived.isdisjoint(step.sources):
                derived.add(Source("step", number))
        return self.results[0] in derived

    @property
    def passes_gradient_on(self) -> bool:
        """Whether the update is the gradient, which a kernel then need not write."""
        return self.results[0] == Source("grad")

    @property
    def state_reads_gradient(self) -> bool:
        """Whether the gradient enters any step, or the state."""
        read = {*self.results[1:], *(x for step in self.steps for x in step.sources)}
        return Source("grad") in read

    def __repr__(self) -> str:
        return f"RowProgram({len(self.steps)} steps)"
