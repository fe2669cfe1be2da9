"""Field types that read values as people write them: in any letter case, as `1e8`, or as a comma-separated list."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from shardbench.errors import UserError
from shardbench.units import parse_bandwidth, parse_price


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), allow_inf_nan=False, defer_build=True
    )


def as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?([eE][-+]?\d{1,2})?\s*", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _as_word_or_none(value: Any) -> Any:
    # YAML reads an unquoted `no` as false and `null` as None, and people write both for "none".
    if value is None or value is False:
        return "none"
    return as_word(value)


def _as_optional(value: Any) -> Any:
    return None if _as_word_or_none(value) == "none" else value


def _as_upper_case(value: Any) -> Any:
    return value.strip().upper() if isinstance(value, str) else value


def _require_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it must be a regular expression ({error})") from None
    return text


def optional(read: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else read(value))


def read_prices(value: Any) -> float | dict[str, float]:
    """One price, or one for each GPU's name, as a mapping or as 'h100=2.50,l40s=0.90'."""
    if isinstance(value, str) and "=" in value:
        pairs = [item.partition("=") for item in as_list(value)]
        value = {name.strip(): price for name, _, price in pairs}
        if len(value) < len(pairs) or not all(price for _, _, price in pairs):
            raise UserError("Give each GPU's price once, with a point, as in --price h100=2.50,l40s=0.90.")
    if isinstance(value, Mapping):
        return {str(name): parse_price(price) for name, price in value.items()}
    return parse_price(value)


Bandwidth = Annotated[int | None, optional(parse_bandwidth)]
Word = BeforeValidator(as_word)
WordOrNone = BeforeValidator(_as_word_or_none)
Number = BeforeValidator(as_number)
Unset = BeforeValidator(_as_optional)
Listed = BeforeValidator(as_list)
Upper = BeforeValidator(_as_upper_case)
Pattern = Annotated[str, AfterValidator(_require_pattern)]
Count = Annotated[int, Field(ge=1, le=1 << 24), Number]
Probability = Annotated[float, Field(ge=0, lt=1), Number]


def is_function_reference(model: object) -> bool:
    return isinstance(model, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", model) is not None
