"""``catch_up=True``: the result of a dense optimizer, at a cost proportional to the batch.

A dense optimizer with momentum or weight decay also moves the rows that have no gradient. Here such
a row is left as it is, and takes all the steps that it missed at once when it is next needed.
`jaxops.optim._lagging` defines the terms *lag*, *current*, *mark* and *tail*.
"""
