MODES: dict[str, int]
ACTIVATION_KINDS: dict[str | None, int]

def list_boundary_runs(
    start: int, stop: int, size: int, mode: int
) -> list[tuple[int, int, int]]: ...
