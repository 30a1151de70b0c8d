"""The forms in which a table is stored and looked up."""
