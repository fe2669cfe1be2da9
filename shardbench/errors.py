"""The errors that users see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the next step, and is shown without a traceback."""


class Unsupported(Exception):
    """A backend cannot run the case as asked. The message becomes the case's reason."""


def closest(word: object, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0.7)
    return matches[0] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The next step after a misspelling: the likely word, or else every choice."""
    choices = list(choices)
    match = closest(word, choices)
    return f"Did you mean '{match}'?" if match else f"Choose from: {', '.join(choices)}."
