"""A rule for the ops that take ragged rows through `query_start_loc`."""

from ..arguments import ArgumentError


def has_first_start(starts: int) -> None:
    if starts < 1:
        raise ArgumentError("query_start_loc is empty, but must have one entry more than there are requests")
