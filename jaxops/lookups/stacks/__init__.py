"""Reading a stack of tables as one table, so that its lookups are lookups of rows."""
