"""The implementation of `convlib.ndimage` and `convlib.signal`: see docs/architecture.md."""
