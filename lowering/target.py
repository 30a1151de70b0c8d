"""What a lowering may know about where it will run."""

from dataclasses import dataclass

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec


@dataclass(frozen=True)
class Target:
    """Where and how one call runs.

    Attributes:
        cpu: Whether the platform is the CPU, where a scatter-add has a repeatable order.
        mesh: The mesh that XLA will partition the lowering over, or None on one device.
        mapped: Whether the lowering is under ``vmap``, so that loops and slices stop being cheap.
        symbolic: Whether any dimension is symbolic.
        exporting: Whether this is for ``jax.export``, which takes only stable operations.
    """

    cpu: bool = False
    mesh: AbstractMesh | None = None
    mapped: bool = False
    symbolic: bool = False
    exporting: bool = False

    @property
    def tuned_cpu(self) -> bool:
        """Whether the forms that are tuned for whole arrays on one CPU apply."""
        return self.cpu and self.mesh is None and not self.mapped and not self.symbolic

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
