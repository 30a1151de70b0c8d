"""How a `SelectedRows` is stored in a treedef, in a pickle and in a serialized ``jax.export``."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp

from jaxops._base.dtypes import is_narrow_float
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role

# The sizes of the axes that index rows: `height`, or `(levels, rows)` for a stack of tables.
RowAxes: TypeAlias = int | tuple[int, int]


class WithRole(NamedTuple):
    """The treedef data of an update with int32 rows, which has no sealed leaf to hold its role."""

    row_axes: RowAxes
    role: str


Static: TypeAlias = RowAxes | WithRole

# Pickles of format 3 store the role as an index into this tuple. Formats 1 and 2 store no role.
_NUMBERED_ROLES = (Role.PLAIN, Role.UPDATE, Role.FINAL)


def row_axes_of(x: Parts) -> RowAxes:
    return x.height if x.levels is None else (x.levels, x.height // x.levels)


def read_static(static: Static) -> tuple[int, int | None, Role]:
    """The height, the levels and the role."""
    axes, role = static if isinstance(static, WithRole) else (static, Role.PLAIN.name)
    height, levels = (axes[0] * axes[1], axes[0]) if isinstance(axes, tuple) else (axes, None)
    return height, levels, Role[role]


def static_from_fields(height: int, role: str, levels: int | None = None) -> Static:
    axes = height if levels is None else (levels, height // levels)
    return axes if role == Role.PLAIN.name else WithRole(axes, role)


def exported_fields(static: Static) -> dict[str, object]:
    height, levels, role = read_static(static)
    return dict(height=height, role=role.name) | ({} if levels is None else dict(levels=levels))


def with_static_role(x: Parts) -> Parts:
    """Give ``x`` a static role that serialized exports know: plain, update or final.

    If the role is traced and turns out to be `Role.FINAL`, the values become NaN.
    """
    if x.role is Role.PLAIN or x.role is Role.FINAL:
        return x
    role = Role.UPDATE if is_narrow_float(x.dtype) else Role.PLAIN
    return replace(x.changeable("with_int_rows"), role=role)


def static_for_int_rows(x: Parts) -> Static:
    return static_from_fields(x.height, Role(int(x.role)).name, x.levels)


def pickled(x: Parts) -> tuple[None, dict[str, PyTree]]:
    fields = dict(_rows=x.rows, _height=x.height, _value=x.value, _merged=x.merged, _step=x.step)
    return None, fields | {
        "_levels": x.levels,
        "_role": x.role.name if isinstance(x.role, Role) else x.role,
    }


def unpickled(fields: dict[str, PyTree]) -> Parts:
    role = fields.get("_role", Role.PLAIN.name)
    if isinstance(role, int | str):
        role = _NUMBERED_ROLES[role] if isinstance(role, int) else Role[role]
    rows, value = jnp.asarray(fields["_rows"], jnp.int32), jnp.asarray(fields["_value"])
    step, levels = fields.get("_step", 0), fields.get("_levels")
    return Parts(rows, fields["_height"], value, role, step, levels, merged=fields["_merged"])
