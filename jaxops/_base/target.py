"""What a back end is told about one use of a primitive, while the program is being lowered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, PartitionSpec

from jaxops._jax.pytrees import PyTree
from jaxops._jax.shapes import Dim


@dataclass(frozen=True)
class Target:
    """Where and how one call runs.

    Attributes:
        platform: ``"cpu"``, ``"cuda"``, or None for any other.
        backend: The user's choice, as given to `jaxops.backend`.
        mesh: The mesh that XLA will partition the call over. None if it runs on one device, or on
            one shard.
        examples: How many examples the enclosing ``vmap`` calls have together. None outside any.
        symbolic: Whether any dimension is symbolic.
        exporting: Whether this is for ``jax.export``, which takes only stable operations.
        eager: Whether the call is outside ``jit``, where it may well run only once.
        offloaded: Whether it is a part for the host in a program for another platform.
        device_kind: The model of the accelerator that it runs on, if JAX says.
    """

    platform: str | None = None
    backend: str = "xla"
    mesh: AbstractMesh | None = None
    examples: Dim | None = None
    symbolic: bool = False
    exporting: bool = False
    eager: bool = False
    offloaded: bool = False
    device_kind: str | None = None

    @property
    def cpu(self) -> bool:
        """Whether the platform is the CPU, where a scatter-add has a repeatable order."""
        return self.platform == "cpu"

    @property
    def plain_cpu(self) -> bool:
        """Whether this is one example of known shape on one CPU, where a loop is cheap."""
        return self.cpu and self.mesh is None and self.examples is None and not self.symbolic

    def on_every_device(self, x: jax.Array) -> jax.Array:
        """``x`` with its first axis whole on each device.

        Given updates that are split over the batch, XLA scatters each part into a table of zeros
        and all-reduces the tables. This makes it exchange the rows instead.
        """
        if self.mesh is None:
            return x
        mesh = jax.sharding.get_abstract_mesh()
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        sharding = jax.NamedSharding(self.mesh if mesh.empty else mesh, spec)
        return lax.with_sharding_constraint(x, sharding)


class Request(NamedTuple):
    """A call that a back end is asked to implement. Shapes are those of one example.

    Attributes:
        name: The primitive's name, less the ``jaxops_`` prefix.
        operands: Its traced operands.
        params: Its parameters.
        results: The types of its results.
        target: Where it will run.
    """

    name: str
    operands: tuple[PyTree, ...]
    params: dict[str, object]
    results: list[ShapedArray]
    target: Target


# A back end's answer to a request: a function of ``(*operands, target, **params)``, or the reason
# why it does not apply, worded to follow "because".
Answer = Callable[..., PyTree] | str
