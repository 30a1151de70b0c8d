"""Transformations that change how an unchanged model looks rows up in its tables.

`grad`, `rows_read`, `accept_quantized` and `sharded_lookups` all take the same steps:

1. `driver.trace` traces the model as a function of its arrays.
2. `survey` follows each table through the jaxpr, to its lookups or to a use of the whole table.
   The result is a `plan`.
3. `rewrite` runs the jaxpr by that plan, and gives each lookup the stored form of its table.

`equations` and `mapped_cond` know which equations are lookups, and `quantized` runs them on codes.
`slots` pairs the cotangent of each lookup with its rows. Under ``sparse=True``, `hoisting` first
moves lookups ahead of work that treats each row separately.
"""
