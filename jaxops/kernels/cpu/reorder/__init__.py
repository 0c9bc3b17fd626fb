"""The CPU kernel that moves data between layouts."""
