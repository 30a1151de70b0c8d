"""Dense results at the cost of the batch: a row takes the steps it missed when it is needed."""
