"""The code in the README and the manual runs, and every public function shows an example."""

import inspect
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest

from .backends import REAL_GPU
from .pages import extract_code

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if extract_code(page)
]
# Code that defines the names which a page assumes.
PREAMBLES = {
    "pytorch.md": "import torch; model = torch.nn.Conv2d(4, 4, 3); "
    "x, w, b = torch.ones(1, 4, 8, 8), model.weight, model.bias"
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs(page, tmp_path):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); {PREAMBLES.get(page.name, '')}"
    code += extract_code(page)
    for name in ("dask", "scipy", "torch", "xarray"):
        if f"import {name}" in code or f"from {name}" in code:
            pytest.importorskip(name)
    with REAL_GPU.activate() if "import cupy" in code else nullcontext():
        process = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "name", ["", ".grad", ".ndimage", ".nn", ".ops", ".scipy", ".signal", ".torch"]
)
def test_public_functions_have_examples(name):
    if name == ".torch":
        pytest.importorskip("torch")
    module = import_module(f"convlib{name}")
    defining_modules = (module.__name__, "convlib._ops.gradients")
    public = {
        key: value
        for key, value in vars(module).items()
        if key in getattr(module, "__all__", ())
        or getattr(value, "__module__", None) in defining_modules
        if not key.startswith("_") and (inspect.isfunction(value) or "Conv" in key)
    }
    assert public
    assert [key for key, value in public.items() if ">>>" not in (value.__doc__ or "")] == []
