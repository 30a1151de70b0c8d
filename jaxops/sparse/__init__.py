"""Row-sparse arrays.

A row-sparse array is a list of *slots*, each of which is a row number and a value. A slot is *live*
if its row is in range, and otherwise *empty*. An array is *merged* if its live slots have distinct
rows, in ascending order unless a mesh splits the slots.

`SelectedRows` is the pytree that users see, and `sealing` stores its row numbers in a leaf that JAX
cannot compute on. Inside the library the same array is a `Parts`, which `merging` and `arithmetic`
work on.
"""
