"""Notices a script that takes only some of the shares of a choice, as with a lone `argmax == 0`.

An even spread is the worst case only if the rows that one share lacks go to another that is taken too.
Otherwise the share's size is an unknown number, and the run with other numbers makes it larger.
"""

from __future__ import annotations

import atexit
import itertools
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from . import journal, optimizers, variant
from .values import FIRST_CHOICE, LOOSE, SPREAD, TALLY

_MOST_OPEN = 256


class _Choice:
    def __init__(self, scores: Any, chosen: Any, rows: int) -> None:
        self.place, self.updates = journal.place(), optimizers.updates
        self.storage = StorageWeakRef(chosen.untyped_storage())
        self.rows, self.candidates = rows, scores.numel()
        self.selected: dict[int, Any] = {}  # The union of its masks, by their length.
        self.counted = 0.0
        self.taken_at: set[str] = set()

    def is_partly_taken(self) -> bool:
        return bool(self.selected) or 0 < self.counted < self.rows

    def is_over(self) -> bool:
        return self.updates != optimizers.updates or self.storage.expired()

    def doubt(self) -> None:
        journal.note("doubt", f"only some shares of the choice at {self.place} are taken, and may be larger")


_open: dict[int, _Choice] = {}  # By the bit that marks the origins of what derives from each.
_bits = itertools.cycle([FIRST_CHOICE << shift for shift in range(_MOST_OPEN)])
_partly_taken: set[str] = set()  # The places of such choices.


def begin(scores: Any, chosen: Any, rows: int) -> int:
    """Gives the origin of a new choice's indices."""
    bit, choice = next(_bits), _Choice(scores, chosen, rows)
    for own, old in list(_open.items()):
        if old.is_partly_taken() and (own == bit or (old.place == choice.place and old.is_over())):
            _partly_taken.add(_open.pop(own).place)
            for place in old.taken_at:
                journal.note("read-number", place)
    if variant.OTHER_NUMBERS and choice.place in _partly_taken:
        return SPREAD | LOOSE
    _open[bit] = choice
    return SPREAD | bit


def _taken(origin: int) -> list[tuple[int, _Choice]]:
    found = [(bit, choice) for bit, choice in _open.items() if origin & bit]
    for _, choice in found:
        if optimizers.updates > choice.updates + 1 and choice.is_partly_taken():
            choice.doubt()  # It serves step after step, so no later choice can try it larger.
        choice.taken_at.add(journal.place())
    return found


def note_mask(origin: int, mask: Any) -> None:
    """The mask is on the host, and sets a shape."""
    flat = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].flatten() != 0
    for bit, choice in _taken(origin):
        union = choice.selected[len(flat)] = flat | choice.selected.get(len(flat), False)
        # A mask over all candidates selects as many whichever are chosen.
        if len(flat) == choice.candidates or union.all():
            del _open[bit]


def note_count(origin: int, count: float) -> None:
    for _, choice in _taken(origin) if origin & TALLY else ():
        choice.counted += count


@atexit.register
def _doubt_the_untried() -> None:
    for choice in _open.values():
        if choice.is_partly_taken() and choice.place not in _partly_taken:
            choice.doubt()
