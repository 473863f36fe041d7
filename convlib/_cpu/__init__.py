"""The CPU: `device` is its entrance."""
