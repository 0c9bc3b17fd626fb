"""Memory layouts, and arrays stored in them."""
