"""The learning rate, the weight average and the checkpoints, from the position in the run alone."""

SAVES = 50  # the most checkpoints at the ends of a run's epochs, beside the first and the last


def rate_factor(progress: float, warmup: float) -> float:
    """Linear warm-up, then linear decay to zero. `progress` runs from 0 to 1."""
    return progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)


def averaging_decay(step: int, decay: float) -> float:
    """Early on, the average reaches back over a twentieth of the steps so far."""
    return min(decay, step / (step + 20))


def is_saved(epoch: int, epochs: float) -> bool:
    """After so many. With few frames, a checkpoint takes as long as an epoch does."""
    return epoch == 1 or epoch >= epochs or epoch % -(-epochs // SAVES) == 0
