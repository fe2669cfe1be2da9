"""Keep secrets out of results and logs."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"(^|[_.])(token|secret|password|passwd|credentials?|(api|access|private)_?key)($|_)", re.I)
REDACTED = "[redacted]"


def redact(value: Any) -> Any:
    """Remove values whose key says that they are secret, and the environment's secrets from text."""
    if isinstance(value, dict):
        return {
            key: REDACTED if isinstance(item, str) and _SECRET_NAME.search(key) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item) for item in value]
    if isinstance(value, str):
        for name, secret in os.environ.items():
            if len(secret) >= 8 and secret in value and _SECRET_NAME.search(name):
                value = value.replace(secret, REDACTED)
        return re.sub(r"(?<=://)[^/\s@]+@|\bhf_[A-Za-z0-9]{30,}", REDACTED, value)
    return value
