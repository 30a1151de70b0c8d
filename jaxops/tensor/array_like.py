"""What makes a `DenseTensor` feel like an array: operators, reductions and conversions."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._frontend.arguments import as_array
from jaxops._frontend.input_types import ArrayInput
from jaxops.tensor.holders import can_be_read_together

Tensor = TypeVar("Tensor", bound="ArrayLikeTensor")
Function: TypeAlias = Callable[..., jax.Array]
Axes: TypeAlias = int | Sequence[int] | None

_OPERAND_TYPES = (bool, int, float, complex, list, tuple, np.generic, np.ndarray, jax.Array)


class LeftToTheCaller(TypeError, AttributeError):
    """Declines ``t.reshape(..., order=)``, which ``np.reshape`` and ``jnp.reshape`` try first.

    NumPy catches the one base and JAX the other, and each then reshapes an array of its own kind.
    """


def _is_operand(x: object) -> bool:
    return isinstance(x, _OPERAND_TYPES) or hasattr(x, "__jax_array__")


def _as_comparand(x: object) -> jax.Array | None:
    """``x`` as an array, or None if it is something else, such as a string or a list of them."""
    try:
        return as_array("==", "an operand", x) if _is_operand(x) else None
    except TypeError:
        return None


def _unary(fun: Function) -> Callable[[Tensor], Tensor]:
    return lambda self: self._compute(fun, self)


def _binary(fun: Function) -> Callable[[Tensor, ArrayInput], Tensor]:
    return lambda self, x: self._compute(fun, self, x) if _is_operand(x) else NotImplemented


def _reflected(fun: Function) -> Callable[[Tensor, ArrayInput], Tensor]:
    return lambda self, x: self._compute(fun, x, self) if _is_operand(x) else NotImplemented


def _reduction(name: str) -> Function:
    def reduce(self: "ArrayLikeTensor", axis: Axes = None, **options: object) -> jax.Array:
        # `np.sum(t)` calls `t.sum(out=...)`, and is owed NumPy's result, summed in NumPy's dtype.
        array = np.asarray(self) if "out" in options else self.to_array()
        return getattr(array, name)(axis=axis, **options)

    return reduce


class ArrayLikeTensor:
    """The array behaviour of `DenseTensor`, which supplies the members that are declared first."""

    # What `bool` gives: a constant, or a test of all the elements, any, or the only one. It is set
    # on the boolean result of an operator alone, and views and flattening forget it.
    __slots__ = ("_truth",)
    _truth: bool | Literal["all", "any", "only"]

    if TYPE_CHECKING:

        @property
        def holder(self) -> jax.Array: ...
        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> np.dtype: ...
        def to_array(self) -> jax.Array: ...
        def _with_result(self, fun: Function, operands: Sequence[Any]) -> Any:
            """The tensor that ``fun`` computes from arrays and tensors, of which this is one."""

    def _compute(self, fun: Function, *operands: object) -> Self:
        operands = tuple(
            x if isinstance(x, ArrayLikeTensor) else as_array(fun.__name__, "an operand", x)
            for x in operands
        )
        result = self._with_result(fun, operands)
        if result.dtype == bool:
            result._truth = "only"
        return result

    __neg__, __pos__ = _unary(jnp.negative), _unary(jnp.positive)
    __abs__, __invert__ = _unary(jnp.abs), _unary(jnp.invert)
    __add__, __radd__ = _binary(jnp.add), _reflected(jnp.add)
    __sub__, __rsub__ = _binary(jnp.subtract), _reflected(jnp.subtract)
    __mul__, __rmul__ = _binary(jnp.multiply), _reflected(jnp.multiply)
    __truediv__, __rtruediv__ = _binary(jnp.divide), _reflected(jnp.divide)
    __floordiv__, __rfloordiv__ = _binary(jnp.floor_divide), _reflected(jnp.floor_divide)
    __mod__, __rmod__ = _binary(jnp.mod), _reflected(jnp.mod)
    __rpow__ = _reflected(jnp.power)
    __matmul__, __rmatmul__ = _binary(jnp.matmul), _reflected(jnp.matmul)
    __and__, __rand__ = _binary(jnp.bitwise_and), _reflected(jnp.bitwise_and)
    __or__, __ror__ = _binary(jnp.bitwise_or), _reflected(jnp.bitwise_or)
    __xor__, __rxor__ = _binary(jnp.bitwise_xor), _reflected(jnp.bitwise_xor)
    __lshift__, __rlshift__ = _binary(jnp.left_shift), _reflected(jnp.left_shift)
    __rshift__, __rrshift__ = _binary(jnp.right_shift), _reflected(jnp.right_shift)
    __lt__, __le__ = _binary(jnp.less), _binary(jnp.less_equal)
    __gt__, __ge__ = _binary(jnp.greater), _binary(jnp.greater_equal)

    sum, mean = _reduction("sum"), _reduction("mean")
    min, max = _reduction("min"), _reduction("max")
    any, all = _reduction("any"), _reduction("all")

    def __pow__(self, exponent: ArrayInput) -> Self:
        if isinstance(exponent, int):  # JAX multiplies instead, if it sees the integer itself
            return self._compute(lambda x: x**exponent, self)
        return _binary(jnp.power)(self, exponent)

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._equality(jnp.equal, other, self is other)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self._equality(jnp.not_equal, other, self is not other)

    __hash__ = object.__hash__

    def _equality(self, fun: Function, other: object, by_identity: bool) -> Self:
        """Containers take the truth of ``==``, so ``t in items`` must neither raise nor guess."""
        operand = other if isinstance(other, ArrayLikeTensor) else _as_comparand(other)
        if operand is None or not self._is_comparable_with(operand):
            return NotImplemented
        result = self._compute(fun, self, operand)
        if isinstance(operand, ArrayLikeTensor) or 0 in result.shape:
            result._truth = by_identity
        else:
            result._truth = "all" if fun is jnp.equal else "any"
        return result

    def _is_comparable_with(self, other: "ArrayLikeTensor | jax.Array") -> bool:
        pairs = zip(reversed(self.shape), reversed(other.shape))
        holder = other.holder if isinstance(other, ArrayLikeTensor) else other
        broadcasts = all(n == m or 1 in (n, m) for n, m in pairs)
        return broadcasts and can_be_read_together(self.holder, holder)

    def __bool__(self) -> bool:
        truth = getattr(self, "_truth", True) if self.shape else "only"
        if isinstance(truth, bool):
            return truth
        elements = self.to_array()
        if truth == "only" and elements.size != 1:
            raise ValueError(
                f"DenseTensor: a comparison of shape {elements.shape} is neither true nor false. "
                "Call .any() or .all()."
            )
        return bool(elements.any() if truth == "any" else elements.all())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("DenseTensor: a scalar has no len()")
        return self.shape[0]

    def __index__(self) -> int:
        if self.shape:  # NumPy asks this of every index, so answer without reading the elements
            raise TypeError(f"DenseTensor: only a scalar is an integer, got shape {self.shape}")
        return operator.index(self.to_array())

    def __int__(self) -> int:
        return int(self.to_array())

    def __float__(self) -> float:
        return float(self.to_array())

    def __complex__(self) -> complex:
        return complex(self.to_array())

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.to_array().item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.to_array().tolist()

    def __jax_array__(self) -> jax.Array:
        return self.to_array()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_array(), dtype, copy=copy)

    @property
    def __array_priority__(self) -> int:
        """NumPy computes ``ndarray + t`` itself, but must leave a traced tensor to us."""
        return 100 if isinstance(self.holder, jax.core.Tracer) else -(10**7)

    def __dlpack__(self, **options: Any) -> object:
        return self.to_array().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return jax.device_put(self.holder).__dlpack_device__()
