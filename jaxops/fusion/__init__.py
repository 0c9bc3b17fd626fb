"""Post-ops, and the equation that applies them inside a resize."""
