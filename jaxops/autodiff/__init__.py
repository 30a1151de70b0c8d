"""Gradients in which a table that is only looked up gets a `SelectedRows`.

``custom_vjp`` cannot return a container as an array's cotangent, so this rewrites the jaxpr:

1. `survey` follows each leaf through the traced loss, and finds its lookups or a dense use.
2. `rewrite` runs the loss with a zero added to the result of each lookup.
3. `grad` differentiates in those zeros, and `lookups` pairs each cotangent with its rows.
"""
