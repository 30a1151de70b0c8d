"""Row-sparse arrays.

`SelectedRows` is the pytree that users see, and `sealing` makes its row numbers a leaf that cannot
be computed on. Inside the library a row-sparse array is `Parts`, which `merging` and `arithmetic`
work on.
"""
