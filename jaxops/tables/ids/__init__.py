"""The `Vocabulary`, which maps ids to rows of a table, on the host.

Internally an id has a *seat*, which is its index in the vocabulary's arrays. `layout` maps seats to
rows. Time is counted in calls: each batch advances a clock by one.
"""
