"""How accelerate treats the names and values in its config files."""

from collections.abc import Iterable
from typing import Any

from shardbench.errors import closest
from shardbench.interop.imported_config import ImportedConfig


def choice(imported: ImportedConfig, key: str, value: Any, choices: Iterable[str]) -> str | None:
    """One of accelerate's names, in any letter case or by its number. Anything else is rejected."""
    names = list(choices)
    word = str(value)
    if value is False:
        # YAML reads an unquoted `no` as false.
        word = "NO"
    elif type(value) is int and 0 < value <= len(names):
        word = names[value - 1]
    for name in names:
        if name.lower() == word.lower():
            return name
    if likely := closest(word, map(str.lower, names)):
        imported.reject(key, "misspelt", f"accelerate has no '{value}'; the likely spelling is {likely}")
    else:
        imported.reject(key, "no equivalent", f"'{value}' cannot be run here; choose from {', '.join(names)}")
    return None


def note_ignored_key(imported: ImportedConfig, key: str, name: str, known: Iterable[str]) -> None:
    if likely := closest(name, known):
        imported.note(key, "misspelt", f"accelerate ignores it; the likely spelling is {likely}")
    else:
        imported.note(key, "inert", "accelerate ignores it")


def reject_unknown_key(imported: ImportedConfig, key: str, name: str, known: Iterable[str]) -> None:
    if likely := closest(name, known):
        imported.reject(key, "misspelt", f"accelerate rejects it; the likely spelling is {likely}")
    else:
        imported.reject(key, "removed", "accelerate rejects it")
