"""The learning rate and the weight average. Both follow from the position in the run alone."""


def rate_factor(progress: float, warmup: float) -> float:
    """Linear warm-up, then linear decay to zero. `progress` runs from 0 to 1."""
    return progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)


def averaging_decay(step: int, decay: float) -> float:
    """Early on, the average reaches back over a twentieth of the steps so far."""
    return min(decay, step / (step + 20))
