"""What users pass in and see: checking and converting arguments, and displaying containers."""
