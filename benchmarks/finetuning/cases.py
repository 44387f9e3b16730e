"""What is fine-tuned."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    data: str
    frames: int
    steps: int
    batch_size: int
    peers: tuple[str, ...] = ("adam",)  # plain, with true old frames, or on the last layers alone
    unseen: str = ""  # what had no part in the choice of `remember`'s method and constants
    has_fresh_head: bool = False  # such a model has no old forces to keep

    @property
    def methods(self) -> tuple[str, ...]:
        return *self.peers, "auto", *["keep"] * (not self.has_fresh_head)


ALL_PEERS = ("adam", "replay", "frozen")
CASES = {
    "chgnet-acac": Case("chgnet", "acac", 30, 100, 1, ALL_PEERS, unseen="model"),
    "sevennet-alloy": Case("sevennet", "alloy", 100, 100, 1, ALL_PEERS, unseen="data"),
    "sevennet-si": Case("sevennet", "si", 100, 400, 1),
    "sevennet-acac-long": Case("sevennet", "acac", 400, 1000, 2, ("adam", "replay")),
    "sevennet-acac-head": Case("sevennet", "acac", 100, 100, 1, has_fresh_head=True),
}
