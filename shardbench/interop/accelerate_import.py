"""Read a user's accelerate config, and account for each of its keys."""

from typing import Any

from shardbench.documents import flatten
from shardbench.errors import closest
from shardbench.interop.accelerate_export import STRATEGIES
from shardbench.interop.account import Account

_PREFETCH = ("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH")
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_BACKENDS = {"DEEPSPEED": "ds", "FSDP": "fsdp", "NO": "ddp", "MULTI_GPU": "ddp", "MULTI_CPU": "ddp"}
_ADDRESSES = ("main_process_ip", "main_process_port", "gpu_ids", "rdzv_backend", "same_network", "machine_rank")
_LAUNCHER_ONLY = (
    "command_file", "commands", "compute_environment", "debug", "downcast_bf16", "enable_cpu_affinity", "fp8_config",
    "ipex_config", "main_training_function", "megatron_lm_config", "mpirun_config", "tpu_env", "tpu_name",
    "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_zone", "use_cpu",
)  # fmt: skip
TOP_LEVEL_KEYS = {
    *_ADDRESSES, *_LAUNCHER_ONLY, "deepspeed_config", "distributed_type", "dynamo_backend", "dynamo_config",
    "fsdp_config", "mixed_precision", "num_machines", "num_processes", "parallelism_config",
}  # fmt: skip
_FSDP1_SWITCHES = ("forward_prefetch", "use_orig_params")
_FSDP_INERT = {
    "backward_prefetch_policy": "an old spelling that accelerate ignores; write fsdp_backward_prefetch",
    "limit_all_gathers": "the launcher does not forward it, and it is on by default",
    "state_dict_type": "matters only when saving",
    "sync_module_states": "every rank starts from the same weights here",
}
_FSDP_KEYS = (
    *_FSDP1_SWITCHES, *_FSDP_INERT, "activation_checkpointing", "activation_checkpointing_offload", "auto_wrap_policy",
    "backward_prefetch", "cpu_ram_efficient_loading", "ignored_modules", "min_num_params", "offload_params",
    "reshard_after_forward", "sharding_strategy", "transformer_layer_cls_to_wrap", "version",
)  # fmt: skip


def _choice(account: Account, key: str, value: Any, choices: Any) -> str | None:
    """One of accelerate's names, in any letter case or by its number."""
    names = list(choices)
    word = (
        "NO" if value is False else names[value - 1] if type(value) is int and 0 < value <= len(names) else str(value)
    )
    if match := next((name for name in names if name.lower() == word.lower()), None):
        return match
    if likely := closest(word, map(str.lower, names)):
        account.reject(key, "misspelt", f"accelerate has no '{value}'; the likely spelling is {likely}")
    else:
        account.reject(key, "no equivalent", f"'{value}' cannot be run here; choose from {', '.join(names)}")
    return None


def unknown_key(account: Account, key: str, name: str, known: Any, is_fatal: bool = False) -> None:
    match = closest(name, known)
    detail = f"accelerate {'rejects' if is_fatal else 'ignores'} it" + (
        f"; the likely spelling is {match}" if match else ""
    )
    (account.reject if is_fatal else account.note)(
        key, "misspelt" if match else "removed" if is_fatal else "inert", detail
    )


def _read_strategy(account: Account, block: dict[str, Any], version: int) -> None:
    account.settings["stage"] = 3
    used, ignored = ("reshard_after_forward", "sharding_strategy")[:: 1 if version == 2 else -1]
    key = f"fsdp_config.fsdp_{used}"
    if version == 2 and used in block:
        if isinstance(block[used], bool):
            account.apply(key, stage=3 if block[used] else 2)
        else:
            account.reject(key, "rejected", "FSDP2 takes true or false, and accelerate rejects anything else")
    elif used in block and (name := _choice(account, key, block[used], STRATEGIES)):
        stage, is_hybrid = STRATEGIES[name]
        account.apply(key, stage=stage, **({"shard_group": "node"} if is_hybrid else {}))
    if ignored in block:
        account.note(f"fsdp_config.fsdp_{ignored}", "inert", f"FSDP{version} ignores it, and reads fsdp_{used}")
        if used not in block and str(block[ignored]).upper() not in ("TRUE", "FULL_SHARD", "1"):
            account.warnings.append(f"FSDP{version} ignores fsdp_{ignored}, so the model stays fully sharded.")


def _read_wrapping(account: Account, block: dict[str, Any]) -> None:
    policy_key, classes_key, size_key = (
        f"fsdp_config.fsdp_{name}" for name in ("auto_wrap_policy", "transformer_layer_cls_to_wrap", "min_num_params")
    )
    policy = _choice(
        account,
        policy_key,
        block.get("auto_wrap_policy", "NO_WRAP"),
        ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    )
    if policy is None:
        return
    account.settings["wrap"] = {"TRANSFORMER_BASED_WRAP": "block", "NO_WRAP": "root"}.get(
        policy, block.get("min_num_params", 10**8)
    )
    for key, name in ((policy_key, "auto_wrap_policy"), (size_key, "min_num_params")):
        if name in block and (key == policy_key or policy == "SIZE_BASED_WRAP"):
            account.apply(key, wrap=account.settings["wrap"])
    if (classes := block.get("transformer_layer_cls_to_wrap")) and policy == "TRANSFORMER_BASED_WRAP":
        names = classes if isinstance(classes, list) else str(classes).split(",")
        account.settings["block_class"] = [str(name).strip() for name in names]
        account.note(classes_key, "applied", "the model must have these classes")
    if policy == "NO_WRAP":
        account.warnings.append("There is no wrap policy, so the whole model is one unit, and is gathered all at once.")


def _read_fsdp(account: Account, written: dict[str, Any]) -> None:
    block = {
        key.removeprefix("fsdp_"): value
        for key, value in written.items()
        if value is not None and key.startswith("fsdp_")
    }
    for key in written:
        if key.startswith("fsdp_") and key[5:] in _FSDP_KEYS:
            account.note(f"fsdp_config.{key}", "inert", _FSDP_INERT.get(key[5:], "not used with these settings"))
        else:
            unknown_key(account, f"fsdp_config.{key}", key, [f"fsdp_{name}" for name in _FSDP_KEYS])
    version = 2 if block.get("version") == 2 else 1
    account.backend = "fsdp2" if version == 2 else "fsdp"
    _read_strategy(account, block, version)
    _read_wrapping(account, block)
    # What `accelerate launch` chooses where the file is silent.
    tuning = {"backward_prefetch": "NO_PREFETCH", "use_orig_params": True}
    for name, value in block.items():
        key = f"fsdp_config.fsdp_{name}"
        if name == "version":
            account.note(key, "applied", f"backend {account.backend}")
        elif name in (
            "offload_params",
            "activation_checkpointing",
            "cpu_ram_efficient_loading",
            *_FSDP1_SWITCHES,
        ) and not isinstance(value, bool):
            account.reject(key, "rejected", "it must be true or false")
        elif name == "offload_params":
            account.apply(key, offload="all" if value else "none")
        elif name == "activation_checkpointing":
            account.apply(key, activation_checkpointing=value)
        elif name == "cpu_ram_efficient_loading" and value:
            account.apply(key, init="rank0")
        elif name == "cpu_ram_efficient_loading":
            account.note(
                key,
                "no equivalent",
                "each rank would load the whole model on its host, as under --set driver=accelerate",
            )
        elif name in ("ignored_modules", "activation_checkpointing_offload") and value:
            account.reject(key, "no equivalent", "it changes memory in a way that shardbench cannot reproduce")
        elif version == 1 and name in ("backward_prefetch", *_FSDP1_SWITCHES):
            account.note(key, "applied", "passed to FSDP")
            tuning[name] = (
                value if name in _FSDP1_SWITCHES else _choice(account, key, value, _PREFETCH) or "NO_PREFETCH"
            )
    if version == 1:
        account.settings["fsdp"] = tuning
        if "backward_prefetch_policy" in block and "backward_prefetch" not in block:
            account.warnings.append("fsdp_backward_prefetch_policy is ignored, so backward prefetches nothing.")


def _read_parallelism(account: Account, block: dict[str, Any]) -> None:
    sizes = {key.removeprefix("parallelism_config_"): value for key, value in block.items()}
    for key in block:
        name = key.removeprefix("parallelism_config_")
        if name == "dp_shard_size" and sizes.get("dp_replicate_size", 1) != 1:
            account.apply(f"parallelism_config.{key}", shard_group=sizes[name])
        elif name.startswith("dp_"):
            account.note(f"parallelism_config.{key}", "applied", "follows from the ranks and shard_group")
        elif name.endswith("_size") and sizes[name] != 1:
            account.reject(f"parallelism_config.{key}", "no equivalent", "shardbench measures data parallelism only")
        else:
            account.note(f"parallelism_config.{key}", "inert", "that kind of parallelism is off")


def _read_processes(account: Account, config: dict[str, Any]) -> None:
    processes, machines = config.get("num_processes"), config.get("num_machines") or 1
    if processes is not None:
        account.apply("num_processes", ranks=processes)
    if "num_machines" in config:
        account.note("num_machines", "applied", "num_processes counts all machines together")
    if type(processes) is int and type(machines) is int and machines > 1:
        if processes % machines:
            account.reject(
                "num_machines",
                "inert",
                f"{processes} processes, which count all machines, do not divide among {machines}",
            )
        else:
            account.apply("num_machines", ranks_per_node=processes // machines)
    if processes == 1 and account.backend != "ddp":
        account.warnings.append("num_processes is 1, so nothing is sharded. It counts all machines together.")


def read(account: Account, config: dict[str, Any]) -> None:
    """Everything but a deepspeed_config block that is in use."""
    kind = _choice(account, "distributed_type", config.get("distributed_type", "NO"), _BACKENDS)
    account.backend = _BACKENDS.get(kind or "")
    for key, value in flatten(config).items():
        top = key.partition(".")[0]
        if top in _ADDRESSES:
            account.note(key, "inert", "a file's addresses, ports and devices are never used")
        elif top in _LAUNCHER_ONLY:
            account.note(key, "inert", "plays no part in a training step here")
        elif top.startswith("dynamo_"):
            compiles = key.endswith("dynamo_backend") and str(value).upper() not in ("NO", "FALSE", "NONE")
            account.note(
                key,
                *(
                    ("no equivalent", "the model runs without torch.compile")
                    if compiles
                    else ("inert", "nothing is compiled")
                ),
            )
        elif top not in TOP_LEVEL_KEYS:
            unknown_key(account, key, top, TOP_LEVEL_KEYS, is_fatal=True)
        elif key not in account.keys:
            account.note(key, "inert", "empty" if value in (None, {}) else f"not used when distributed_type is {kind}")
    if kind and "distributed_type" in config:
        account.note("distributed_type", "applied", "chooses the backend")
    precision = config.get("mixed_precision")
    if precision is not None and (name := _choice(account, "mixed_precision", precision, _PRECISIONS)):
        account.apply("mixed_precision", precision=_PRECISIONS[name])
    blocks = {
        name: block if isinstance(block := config.get(name), dict) else {}
        for name in ("fsdp_config", "parallelism_config")
    }
    if kind == "FSDP":
        _read_fsdp(account, blocks["fsdp_config"])
    _read_parallelism(account, blocks["parallelism_config"])
    _read_processes(account, config)
    if kind == "NO":
        account.settings["ranks"] = 1
        account.warnings.append("distributed_type is NO, so this is one process and nothing is sharded.")
    elif precision is None and kind == "FSDP":
        account.warnings.append(
            "mixed_precision is not set, so accelerate trains in fp32 unless the script chooses otherwise."
        )
