"""Damages a request's JSON."""

import random
from typing import Any


def mutated(value: Any, rng: random.Random, share: float = 1 / 15) -> Any:
    """A copy in which about this share of the members is of some other kind."""
    if rng.random() < share:
        return rng.choice([None, True, -1, 0, 2**64, 0.5, "", "\0\ud800", [], [[]], [None], {}, {"type": 1}])
    if isinstance(value, dict):
        return {key: mutated(member, rng, share) for key, member in value.items()}
    return [mutated(item, rng, share) for item in value] if isinstance(value, list) else value
