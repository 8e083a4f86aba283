"""transformers' generate() asks the device whether it is done, and would never hear yes."""

from __future__ import annotations

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_at_longest: list[bool] = []  # What the latest check of a generated sequence's length found.


def install() -> None:
    imports.after("transformers.generation.stopping_criteria", _watch_length)
    imports.after("transformers.generation.utils", _generate_to_longest)


def _watch_length(criteria: Any) -> None:
    def note(criterion: Any, input_ids: Any, *_: Any, **__: Any) -> None:
        _at_longest[:] = [input_ids.shape[-1] >= criterion.max_length]

    imports.before_call(criteria.MaxLengthCriteria, "__call__", note)


def _generate_to_longest(utils: Any) -> None:
    goes_on = getattr(utils.GenerationMixin, "_has_unfinished_sequences", None)
    if goes_on is None:
        return

    def by_length(model: Any, *args: Any, **kwargs: Any) -> Any:
        return not _at_longest.pop() if _at_longest else goes_on(model, *args, **kwargs)

    utils.GenerationMixin._has_unfinished_sequences = by_length
