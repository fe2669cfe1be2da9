"""Open a DeepSpeed or accelerate config, told apart by content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardbench.documents import merge, nest, read_mapping
from shardbench.errors import UserError, closest
from shardbench.interop import accelerate_import, deepspeed_import
from shardbench.interop.account import Account, normalise
from shardbench.interop.deepspeed_tuning import ZERO
from shardbench.schema.scenario import Scenario
from shardbench.schema.validation import validate

# accelerate's own names for a few of DeepSpeed's keys.
_INLINE = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_stage": f"{ZERO}.stage",
    "offload_optimizer_device": f"{ZERO}.offload_optimizer.device",
    "offload_param_device": f"{ZERO}.offload_param.device",
    "offload_optimizer_nvme_path": f"{ZERO}.offload_optimizer.nvme_path",
    "offload_param_nvme_path": f"{ZERO}.offload_param.nvme_path",
    "zero3_save_16bit_model": f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
}
_LAUNCHER_KEYS = (
    "deepspeed_hostfile",
    "deepspeed_multinode_launcher",
    "deepspeed_exclusion_filter",
    "deepspeed_inclusion_filter",
    "deepspeed_moe_layer_cls_names",
)
_FILE = "deepspeed_config_file"


def _find_target(account: Account, name: str) -> Path | None:
    # accelerate looks in the working directory; people expect the YAML's folder.
    tried = list(dict.fromkeys(Path(os.path.abspath(folder / name)) for folder in (Path(), account.path.parent)))  # noqa: PTH100
    if found := next((path for path in tried if os.path.isfile(path)), None):  # noqa: PTH113
        if found != tried[0]:
            account.warnings.append(
                f"{_FILE} was found beside the YAML, but accelerate looks in the working directory only."
            )
        return found
    account.is_incomplete = True
    account.reject(
        f"deepspeed_config.{_FILE}", "rejected", f"there is no such file; tried {' and '.join(map(str, tried))}"
    )
    return None


def _read_deepspeed_block(account: Account, block: Mapping[str, Any], precision: Any) -> None:
    inner, target = Account(account.path, "DeepSpeed"), block.get(_FILE)
    inline = {name: value for name, value in block.items() if name in _INLINE}
    if target not in (None, "none"):
        if file := _find_target(account, str(target)):
            account.note(f"deepspeed_config.{_FILE}", "applied", str(file))
            deepspeed_import.read(inner, normalise(read_mapping(file)))
            account.keys |= {f"{file.name}: {key}": fate for key, fate in inner.keys.items()}
        if clashing := [*inline, *(["mixed_precision"] if precision is not None else [])]:
            account.warnings.append(
                f"accelerate refuses {', '.join(clashing)} beside {_FILE}. Here the file's values win."
            )
    else:
        config: dict[str, Any] = {ZERO: {"stage": 2}}
        for name, value in inline.items():
            config = merge(config, nest(_INLINE[name], value))
        deepspeed_import.read(inner, config)
        account.keys |= {
            f"deepspeed_config.{name}": inner.keys[_INLINE[name]] for name in inline if _INLINE[name] in inner.keys
        }
    for name, value in block.items():
        key = f"deepspeed_config.{name}"
        if name == "zero3_init_flag":
            account.apply(key, init="deferred" if value is True else "eager")
        elif name in _LAUNCHER_KEYS or (name in _INLINE and target):
            account.note(
                key, "inert", "the DeepSpeed file decides" if name in _INLINE else "only for accelerate's launcher"
            )
        elif name not in (*_INLINE, _FILE):
            accelerate_import.unknown_key(account, key, name, [*_INLINE, *_LAUNCHER_KEYS, _FILE, "zero3_init_flag"])
    ranks = account.settings.get("ranks", inner.settings.get("ranks"))
    if ranks != inner.settings.get("ranks", ranks):
        account.errors.append(
            f"train_batch_size needs {inner.settings['ranks']} processes, but num_processes is {ranks}."
        )
    account.settings |= inner.settings
    account.defaults, account.total_batch = inner.defaults, inner.total_batch
    account.warnings += inner.warnings
    account.errors += inner.errors


def _resembles(config: Mapping[str, Any], known: set[str]) -> int:
    return sum(key in known or closest(key, known) is not None for key in list(config)[:50])


def read(path: Path) -> Account:
    config = normalise(read_mapping(path))
    as_accelerate, as_deepspeed = (
        _resembles(config, module.TOP_LEVEL_KEYS) for module in (accelerate_import, deepspeed_import)
    )
    if not (as_accelerate or as_deepspeed) or {"model", "cases"} & config.keys():
        raise UserError(
            f"{path} is neither a DeepSpeed nor an accelerate config. A scenario goes to `shardbench run FILE`."
        )
    account = Account(path, "accelerate" if as_accelerate > as_deepspeed else "DeepSpeed")
    if account.library == "DeepSpeed":
        deepspeed_import.read(account, config)
    else:
        accelerate_import.read(account, config)
        if account.backend == "ds":
            block = config.get("deepspeed_config")
            _read_deepspeed_block(account, block if isinstance(block, dict) else {}, config.get("mixed_precision"))
    try:
        validate(Scenario, {"model": "any"} | account.settings)
    except UserError as error:
        account.errors.append(str(error))
        for key, (fate, detail) in account.keys.items():
            if fate == "applied" and f"{detail.partition('=')[0]} cannot be" in str(error):
                account.note(key, "rejected", detail)
    return account
