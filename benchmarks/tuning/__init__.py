"""Fits the prices by which the resize planners rank their plans. See docs/internals/costs.md."""
