"""What `shardbench inspect` prints."""

import json

from shardbench.documents import flatten, show
from shardbench.interop.account import Account
from shardbench.report import formats
from shardbench.report.table import Grid


def render(account: Account, form: str) -> str:
    if form == "json":
        keys = {key: {"fate": outcome, "detail": detail} for key, (outcome, detail) in account.keys.items()}
        document = {"backend": account.backend, "settings": account.settings, "defaults": account.defaults}
        return json.dumps(
            document | {"keys": keys, "warnings": list(account.warnings), "errors": account.errors}, indent=2
        )
    settings = flatten({key: value for key, value in account.settings.items() if key != "deepspeed"})
    title = [
        f"{account.path}: {account.library} config, backend {account.backend or 'unknown'}",
        "Settings: " + (", ".join(f"{key}={show(value)}" for key, value in settings.items()) or "none"),
    ]
    if account.defaults:
        defaults = ", ".join(f"{key}={show(value)}" for key, value in account.defaults.items())
        title.append(f"Unless the scenario says otherwise: {defaults}")
    cells = [[key, outcome + (f": {detail}" if detail else "")] for key, (outcome, detail) in account.keys.items()]
    remarks = [f"Warning: {line}" for line in account.warnings] + [f"Error: {line}" for line in account.errors]
    verdict = (
        "It cannot be run as it is."
        if account.errors
        else f"Run it with: shardbench run SCENARIO --config {account.path}"
    )
    return formats.document(form, title, Grid(["key", "what becomes of it"], cells, text_columns=2), remarks, verdict)
