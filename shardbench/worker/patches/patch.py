"""The one way in which shardbench changes another library."""

from collections.abc import Callable
from typing import Any

from shardbench.errors import Unsupported


def patch(owner: Any, name: str, replacement: Any, why: str) -> Callable[[], None]:
    """Replace an attribute of a module, a class or an object. Returns a function that puts the original back.

    A plain assignment succeeds even after the library has renamed the attribute. The patch would then do nothing, and
    the figures would be wrong without anyone knowing. `why` completes the sentence "It is replaced because ...".
    """
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise Unsupported(
            f"The installed library no longer has {owner_name}.{name}, which shardbench replaces because {why}. "
            "Upgrade shardbench, or install a release that docs/prediction.md lists."
        )
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


def supply(owner: Any, name: str, value: Any) -> None:
    """Add an attribute that a library lacks. In a release that has gained it, the library's own is kept."""
    if not hasattr(owner, name):
        setattr(owner, name, value)
