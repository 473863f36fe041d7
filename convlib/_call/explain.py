"""The public description of a plan."""

from typing import NamedTuple


class Plan(NamedTuple):
    """The description of a call that `explain` returns."""

    device: str
    algorithm: str
    workspace_bytes: int
    details: str

    def __str__(self) -> str:
        return (
            f"{self.algorithm} on {self.device}, {self.workspace_bytes:,} bytes of workspace: "
            f"{self.details}"
        )
