"""Read YAML and JSON as people save them, within limits that refuse hostile files quickly."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson
import yaml

from shardbench.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values once its aliases are expanded"


class _Loader(yaml.SafeLoader):
    """Counts nodes as they are composed, since merge keys would otherwise expand before any later check."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._count = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._count
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias to a node that is still open is a cycle.
        self._count += self._sizes.get(id(node), MAX_VALUES + 1) if is_alias else 1
        if self._count > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if not is_alias:
            self._sizes[id(node)] = self._count - before
            if isinstance(node, yaml.MappingNode):
                _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return node


# YAML 1.1 reads 1e8 as text, and 2027-01-02 as a date; nobody means either here.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' is given twice")
        mapping[key] = value
    return mapping


def _plain(value: Any, depth: int = 0) -> Any:
    """Only what JSON can store, so that every setting survives in a result."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        # The slice keeps a huge range from being counted or written out.
        if value[MAX_VALUES:]:
            raise ValueError(f"a list holds more than {MAX_VALUES:,} values")
        return [_plain(item, depth + 1) for item in value]
    if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{value!r} is not text, a finite number, a list or a mapping")
    return value


def plain(value: Any, origin: str) -> Any:
    """Settings that were given in Python, as a file would have given them."""
    try:
        return _plain(value)
    except ValueError as error:
        raise UserError(f"Cannot use {origin}: {error}.") from None


def parse(text: str, origin: str, *, as_json: bool = False) -> Any:
    try:
        # hjson is what DeepSpeed reads its files with: it allows comments and trailing commas.
        return _plain(hjson.loads(text, object_pairs_hook=_unique) if as_json else yaml.load(text, _Loader))
    except RecursionError:
        cause = _TOO_DEEP
    except yaml.MarkedYAMLError as error:
        cause = f"{error.problem} at line {error.problem_mark.line + 1 if error.problem_mark else 1}"
    except (yaml.YAMLError, ValueError, OverflowError, IndexError, KeyError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
    raise UserError(f"Cannot read {origin}: {cause}. Correct it and try again.")


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML or JSON file, told apart by content, whose top level is a mapping."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for settings. Check the path.")
    # A Python dict, with its single quotes, is YAML.
    code = "".join(line for line in map(str.strip, text.splitlines()) if not line.startswith(("#", "/", "*")))
    document = parse(text, str(path), as_json=re.match(r'\{\s*["/}]', code) is not None)
    if not isinstance(document, dict):
        raise UserError(f"{path} does not hold settings. Write them as 'key: value' lines.")
    return document


def merge(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `update` over `base`, merging nested mappings too. Neither argument is changed."""
    merged = dict(base)
    for key, value in update.items():
        if isinstance(value, Mapping):
            value = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged


def nest(dotted: str, value: Any) -> dict[str, Any]:
    if dotted.count(".") >= MAX_DEPTH:
        raise UserError(f"Cannot use the key '{dotted[:40]}...': {_TOO_DEEP}. Correct it and try again.")
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return value


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of a mapping under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        nested = merge(nested, nest(key, value))
    return nested


def without(mapping: Mapping[str, Any], dotted: str) -> dict[str, Any]:
    """A copy that lacks one leaf, which is named as `flatten` names it."""
    kept = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping) and dotted.startswith(f"{key}."):
            kept[key] = without(value, dotted.removeprefix(f"{key}."))
        elif key != dotted:
            kept[key] = value
    return kept


def show(value: Any) -> str:
    """A value as one would type it after --set."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
