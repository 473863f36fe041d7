"""``python -m tests.distribution WHEEL SDIST``: check their contents and the wheel's size."""

import sys
import tarfile
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
MAX_WHEEL_BYTES = 5_000_000
WHEEL_PATTERNS = ("*.py", "*.pyi", "py.typed", "*.cu", "*.cuh", "_common/*.h")
SDIST_PATTERNS = (*WHEEL_PATTERNS, "*.pyx", "*.pxd", "*.h")


def check_contents(archive_path, member_names, patterns):
    """Exit unless `member_names` has every file under convlib/ that matches one of `patterns`."""
    expected = {
        path.relative_to(ROOT).as_posix()
        for pattern in patterns
        for path in (ROOT / "convlib").rglob(pattern)
    }
    print(f"{archive_path.name}: {archive_path.stat().st_size:,} bytes")
    if missing := expected - set(member_names):
        sys.exit(f"{archive_path.name} lacks {sorted(missing)}")


if __name__ == "__main__":
    wheel, sdist = map(Path, sys.argv[1:])
    with ZipFile(wheel) as archive:
        check_contents(wheel, archive.namelist(), WHEEL_PATTERNS)
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
        check_contents(sdist, names, SDIST_PATTERNS)
    if wheel.stat().st_size > MAX_WHEEL_BYTES:
        sys.exit(f"{wheel.name} is larger than {MAX_WHEEL_BYTES:,} bytes")
