"""Pytest cannot import the adapter without PyTorch, so `tests/pytorch` runs its examples.

Nor can it import `_dask`, which has no examples, without Dask.
"""

collect_ignore = ["_dask", "torch"]
