"""The public operators. Each turns its arguments into arrays and binds a primitive.

An operator's file has the same name here as in ``primitives/``, ``lowering/`` and ``kernels_gpu/``.
"""
