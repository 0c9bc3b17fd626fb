"""The rule language, and the engine that applies rules."""
