"""Gradients in which a table that is only looked up gets a `SelectedRows`.

``custom_vjp`` cannot return a container as the cotangent of an array. So the module `traced` traces
the loss and decides which leaves are tables. `grad` then uses `jaxops.lookups` to add an array of
zeros, called a *perturbation*, to the result of each lookup. Differentiating with respect to the
perturbations gives a cotangent for each id, and never builds one for a whole table.
"""
