"""Telling whether a jitted step costs the batch or the whole of each table, without running it.

1. `capture` traces the step, whichever framework jitted it, and names its arrays.
2. `dataflow` flattens the jaxpr into one graph, in which `accesses` says how each equation touches
   each operand.
3. `tables` tells the tables and their state from ordinary weights.
4. `checks` looks for each kind of fault (`buffers`, `passes`, `lagging`) in the `evidence`: that
   graph, and what `compiled` reads from XLA.
5. `step` gathers the findings into a `report`, which `display` shows.
"""
