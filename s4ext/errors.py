"""The exceptions and warnings that s4ext raises."""

import difflib
from collections.abc import Iterable


class S4Error(ValueError):
    """Input that s4ext cannot work with. The message names the cause."""


class BudgetError(S4Error):
    """No subnet, or no legal space, meets the budget."""


class NotTimedError(S4Error):
    """A table of latencies does not cover a step."""


class BackendError(S4Error):
    """The requested back end cannot run on this build, device or type."""


class NoLabelsError(S4Error):
    """The data has images, and no labels for them."""


class S4Warning(UserWarning):
    """Work goes on, but not as the caller would expect."""


def did_you_mean(name: object, known: Iterable[str], otherwise: str = "", prefix: str = "") -> str:
    """The end of a message about a misspelt name. The closest known one follows `prefix`."""
    close = difflib.get_close_matches(str(name), known := list(known), n=1)
    if close:
        return f"did you mean {prefix}{close[0]}?"
    return otherwise or f"they are {', '.join(known)}"


def check_format(what: object, found: int, newest: int) -> None:
    if found > newest:
        raise S4Error(
            f"{what} has format {found}, and this s4ext reads formats up to {newest}: upgrade s4ext"
        )
