"""Gradients in which a table that is only looked up gets a `SelectedRows`.

``custom_vjp`` cannot return a container as an array's cotangent, so this rewrites the jaxpr:

1. `traced` traces the loss, and `survey` follows each leaf through it to its lookups or to a dense
   use. The result is a `plan`.
2. `rewrite` runs the loss by that plan, with a zero (a perturbation) added to each lookup's result.
3. `grad` differentiates in those zeros, and `slots` pairs each cotangent with its rows.

`lookups` and `mapped_cond` know which equations are lookups. Under ``sparse=True``, `hoisting`
first moves them ahead of the work that `row_local` knows, unless `stacks` says that the rows are
whole tables. `rows_read` goes the same way for the rows alone, and `accept_quantized` to run
the lookups on codes, by `quantized_lookups`.
"""
