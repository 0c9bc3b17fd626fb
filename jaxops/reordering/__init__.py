"""The CPU kernel behind `layouts.reorder`."""
