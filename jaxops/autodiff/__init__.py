"""Gradients in which a table that is only looked up gets a `SelectedRows`.

``custom_vjp`` cannot return a container as an array's cotangent. So `traced` traces the loss and
decides which leaves are tables. `grad` then has `jaxops.lookups` add a zero (a perturbation) to
the result of each lookup, and differentiates in those zeros instead of in the tables.
"""
