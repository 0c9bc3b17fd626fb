"""`optimize` and `explain`, which trace a function and run the rules on it."""
