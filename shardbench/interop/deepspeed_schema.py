"""The keys that the installed DeepSpeed accepts, read from its source, because importing it would import torch."""

import ast
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardbench.errors import UserError

_BLOCKS = {
    "zero_optimization": ("runtime/zero/config.py", "DeepSpeedZeroConfig"),
    "zero_optimization.offload_param": ("runtime/zero/offload_config.py", "DeepSpeedZeroOffloadParamConfig"),
    "zero_optimization.offload_optimizer": ("runtime/zero/offload_config.py", "DeepSpeedZeroOffloadOptimizerConfig"),
    "fp16": ("runtime/precision_config.py", "DeepSpeedFP16Config"),
    "bf16": ("runtime/precision_config.py", "DeepSpeedBF16Config"),
    "compile": ("compile/config.py", "CompileConfig"),
}


class Schema(NamedTuple):
    # The blocks in which an unknown key is an error, with their keys.
    strict_blocks: dict[str, set[str]]
    removed: set[str]
    optimizers: set[str]
    schedulers: set[str]
    # What could not be found in this release's source. Its keys go unchecked, and `inspect` says so.
    unreadable: list[str]


def _fields(source: str, class_name: str) -> set[str]:
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for line in node.body:
                if isinstance(line, ast.AnnAssign):
                    names |= {ast.unparse(line.target), *re.findall(r"alias='(\w+)'", ast.unparse(line))}
    return names


def _listed(source: str, name: str) -> set[str]:
    """The text constants that a list refers to."""
    members = re.search(rf"^{name} = \[(.*?)\]", source, re.MULTILINE | re.DOTALL)
    constants = dict(re.findall(r"^(\w+) = ['\"](\w+)['\"]", source, re.MULTILINE))
    return {constants[member] for member in re.findall(r"\w+", members[1] if members else "") if member in constants}


def _removed(source: str, name: str) -> list[str]:
    table = re.search(rf"^{name} = \{{(.*?)^\}}", source, re.MULTILINE | re.DOTALL)
    return re.findall(r'^    "(\w+)":', table[1] if table else "", re.MULTILINE)


@cache
def installed() -> Schema:
    spec = importlib.util.find_spec("deepspeed")
    if spec is None or spec.origin is None:
        raise UserError("Reading a DeepSpeed config needs DeepSpeed's files. Run `pip install deepspeed`.")
    root = Path(spec.origin).parent

    def read(name: str) -> str:
        return (root / name).read_text(encoding="utf-8") if (root / name).exists() else ""

    config = read("runtime/config.py")
    removed = {*_removed(config, "_REMOVED_TOP_LEVEL_CONFIG_KEYS")}
    removed |= {f"zero_optimization.{key}" for key in _removed(config, "_REMOVED_ZERO_CONFIG_KEYS")}
    blocks = {block: keys for block, (file, name) in _BLOCKS.items() if (keys := _fields(read(file), name))}
    schedulers = _listed(read("runtime/lr_schedules.py"), "VALID_LR_SCHEDULES")
    optimizers = _listed(config, "DEEPSPEED_OPTIMIZERS")
    lists = {"its removed keys": removed, "its optimizers": optimizers, "its schedulers": schedulers}
    unreadable = [block for block in _BLOCKS if block not in blocks] + [name for name in lists if not lists[name]]
    return Schema(blocks, removed, optimizers, schedulers, unreadable)
