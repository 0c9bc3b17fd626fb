"""The result of `explain`, as text and as a picture."""
