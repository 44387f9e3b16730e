"""What is fine-tuned."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    data: str
    frames: int
    steps: int
    batch_size: int
    unseen: str = ""  # what had no part in the choice of `remember`'s method and constants

    @property
    def is_long(self) -> bool:
        return self.steps >= 1000

    @property
    def methods(self) -> tuple[str, ...]:
        """Adam: plain, with true old frames, and on the last layers alone. Then ours."""
        return ("adam", "keep") if self.is_long else ("adam", "replay", "frozen", "auto", "keep")


CASES = {
    "chgnet-acac": Case("chgnet", "acac", 30, 100, 1, "model"),
    "sevennet-alloy": Case("sevennet", "alloy", 100, 100, 1, "data"),
    "sevennet-acac-long": Case("sevennet", "acac", 400, 1000, 2),
}
