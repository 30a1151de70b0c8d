"""What a treedef, a pickle and a serialized export hold of a `SelectedRows`."""

from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp

from jaxops._base.dtypes import is_narrow_float
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role

# The height. Beside int32 rows, which cannot carry a role, the name of any role but the plain one.
Static: TypeAlias = int | tuple[int, str]

# Pickles of format 3 number the roles. Those of formats 1 and 2 have none.
_NUMBERED_ROLES = (Role.PLAIN, Role.UPDATE, Role.FINAL)


def height_and_role(static: Static) -> tuple[int, Role]:
    return (static[0], Role[static[1]]) if isinstance(static, tuple) else (static, Role.PLAIN)


def static_from_fields(height: int, role: str) -> Static:
    return height if role == Role.PLAIN.name else (height, role)


def exported_fields(static: Static) -> dict[str, object]:
    height, role = height_and_role(static)
    return dict(height=height, role=role.name)


def with_static_role(x: Parts) -> Parts:
    """``x`` with one of the roles that stored exports tell apart. A traced final update is NaN."""
    if x.role is Role.PLAIN or x.role is Role.FINAL:
        return x
    role = Role.UPDATE if is_narrow_float(x.dtype) else Role.PLAIN
    return replace(x.changeable("with_int_rows"), role=role)


def static_for_int_rows(x: Parts) -> Static:
    return static_from_fields(x.height, Role(int(x.role)).name)


def pickled(x: Parts) -> tuple[None, dict[str, PyTree]]:
    fields = dict(_rows=x.rows, _height=x.height, _value=x.value, _merged=x.merged, _step=x.step)
    return None, fields | {"_role": x.role.name if isinstance(x.role, Role) else x.role}


def unpickled(fields: dict[str, PyTree]) -> Parts:
    role = fields.get("_role", Role.PLAIN.name)
    if isinstance(role, int | str):
        role = _NUMBERED_ROLES[role] if isinstance(role, int) else Role[role]
    rows, value = jnp.asarray(fields["_rows"], jnp.int32), jnp.asarray(fields["_value"])
    return Parts(rows, fields["_height"], value, role, fields.get("_step", 0), fields["_merged"])
