"""Which run of the job this is. estimate/command/variants.cpp compares the runs."""

from __future__ import annotations

import os

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WORDS = os.environ.get("FASTMON_ESTIMATE_VARIANT", "").split()

TRUE_MASKS = "masks" in _WORDS  # A mask that derives from the host's data selects what it really does.
OTHER_CHOICES = "choices" in _WORDS  # Branches go the other way, and assumed counts differ.
OTHER_NUMBERS = "numbers" in _WORDS  # Numbers that no kernel has computed are not zero.
SKEWED = "skewed" in _WORDS  # The same candidates win nearly every row of a choice by score.
RAMP = "ramp" in _WORDS  # The candidates' shares all differ.
ROTATED = "rotated" in _WORDS  # With RAMP: the same shares go to other candidates.


def install() -> None:
    """Runs can be compared only if they draw the same batches."""
    imports.after("torch.random", _seed)
    imports.after("numpy.random", _seed_numpy)


def _seed(torch_random: Any) -> None:
    import random

    random.seed(0)
    torch_random.default_generator.manual_seed(0)


def _seed_numpy(numpy_random: Any) -> None:
    import random

    numpy_random.seed(0)
    numpy_random.bit_generator.randbits = random.Random(0).getrandbits


def hide_output() -> None:
    """The user has seen the first run's. The errors of one with other values would mislead."""
    if OTHER_CHOICES or OTHER_NUMBERS or SKEWED or RAMP:
        with open(os.devnull, "w") as nowhere:
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)
