"""Looking rows up first, so that the work that a loss does on a table is done on those alone."""
