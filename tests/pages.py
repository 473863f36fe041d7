"""``python tests/pages.py PAGE``: run a Markdown page's Python blocks, as one program."""

import re
import sys
from pathlib import Path

_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def extract_code(page: Path) -> str:
    """The Python blocks of `page` at their original line numbers, so that tracebacks match it."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in _BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


if __name__ == "__main__":
    exec(compile(extract_code(Path(sys.argv[1])), sys.argv[1], "exec"), {"__name__": "__main__"})
