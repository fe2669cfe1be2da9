"""`shardbench inspect`: what becomes of each key of a config file, and whether the file can run."""

from pathlib import Path

from shardbench.backends.limits import why_unsupported
from shardbench.errors import UserError
from shardbench.interop import importer
from shardbench.interop.account import Account
from shardbench.planning import config_cases
from shardbench.planning.layers import Layer, Origin
from shardbench.planning.resolve import resolve
from shardbench.schema.job import ModelFacts

# A file's limits do not depend on the model, so any will do.
_ANY_MODEL = ModelFacts(
    name="any", parameters=10**9, trainable_parameters=10**9, block_parameters=10**7, hidden_size=1024
)


_ANY_WORLD_SIZE = 64


def _why_it_cannot_run(account: Account) -> str | None:
    """Make the job that `run --config` would, on real GPUs, so that the two commands cannot disagree."""
    draft = config_cases.from_account(account, account.path.name, Layer(Origin.SCENARIO, {"model": "any"}))
    # Where the file leaves the ranks open, a batch that they do not divide is no fault of the file's.
    ranks = draft.scenario.ranks or _ANY_WORLD_SIZE
    try:
        return why_unsupported(resolve(draft, _ANY_MODEL, "gpu", ranks))
    except UserError as error:
        return str(error) if draft.scenario.ranks else None


def inspect(path: Path) -> Account:
    account = importer.read(path)
    if account.backend and not account.errors and (reason := _why_it_cannot_run(account)):
        account.errors.append(reason)
    return account
