"""Validation and planning of the arguments and operands of a public call."""
