"""Groups of ops, the regions that share a layout, and the equations that they become."""
