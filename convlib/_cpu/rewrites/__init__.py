"""The rewrites that only the CPU uses, each with its cost."""
