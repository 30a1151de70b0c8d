"""Handing back a buffer without its gradient."""

from jaxops.primitives.core.identity import define_identity

share_data_p = define_identity("share_data", differentiable=False)
