"""Read a user's accelerate config, and account for each of its keys."""

from typing import Any

from shardbench.backends.registry import BACKENDS
from shardbench.documents import flatten
from shardbench.interop import accelerate_fsdp_import
from shardbench.interop.accelerate_values import choice, reject_unknown_key
from shardbench.interop.account import Account

_PRECISIONS = ("no", "bf16", "fp16")
_BACKENDS = {"DEEPSPEED": "ds", "FSDP": "fsdp", "NO": "ddp", "MULTI_GPU": "ddp", "MULTI_CPU": "ddp"}
_ADDRESSES = ("main_process_ip", "main_process_port", "gpu_ids", "rdzv_backend", "same_network", "machine_rank")
_LAUNCHER_ONLY = (
    "command_file", "commands", "compute_environment", "debug", "downcast_bf16", "enable_cpu_affinity", "fp8_config",
    "ipex_config", "main_training_function", "megatron_lm_config", "mpirun_config", "tpu_env", "tpu_name",
    "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_zone", "use_cpu",
)  # fmt: skip
_NO_COMPILE = ("NO", "FALSE", "NONE")
TOP_LEVEL_KEYS = {
    *_ADDRESSES, *_LAUNCHER_ONLY, "deepspeed_config", "distributed_type", "dynamo_backend", "dynamo_config",
    "fsdp_config", "mixed_precision", "num_machines", "num_processes", "parallelism_config",
}  # fmt: skip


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
    processes = config.get("num_processes")
    machines = config.get("num_machines") or 1
    if processes is not None:
        account.apply("num_processes", ranks=processes)
    if "num_machines" in config:
        account.note("num_machines", "applied", "num_processes counts all machines together")
    if type(processes) is int and type(machines) is int and machines > 1:
        if processes % machines:
            account.reject(
                "num_machines",
                "rejected",
                f"{processes} processes, which count all machines, do not divide among {machines}",
            )
        else:
            account.apply("num_machines", ranks_per_node=processes // machines)
    if processes == 1 and account.backend and BACKENDS[account.backend].stages:
        account.warn("num_processes is 1, so nothing is sharded. It counts all machines together.", "ranks")


def _account_for_top_level_keys(account: Account, config: dict[str, Any], kind: str | None) -> None:
    """Keys that are in use get a better account afterwards."""
    for key, value in flatten(config).items():
        top = key.partition(".")[0]
        if top in _ADDRESSES:
            account.note(key, "inert", "a file's addresses, ports and devices are never used")
        elif top in _LAUNCHER_ONLY:
            account.note(key, "inert", "plays no part in a training step here")
        elif key.endswith(("dynamo_backend", "dynamo_config.backend")) and str(value).upper() not in _NO_COMPILE:
            account.note(key, "no equivalent", "the model runs without torch.compile")
        elif top.startswith("dynamo_"):
            account.note(key, "inert", "nothing is compiled")
        elif top not in TOP_LEVEL_KEYS:
            reject_unknown_key(account, key, top, TOP_LEVEL_KEYS)
        elif key not in account.keys:
            account.note(key, "inert", "empty" if value in (None, {}) else f"not used when distributed_type is {kind}")


def _read_precision(account: Account, written: Any, kind: str | None) -> None:
    precision = "no" if written is None else choice(account, "mixed_precision", written, _PRECISIONS)
    if precision in ("bf16", "fp16"):
        account.apply("mixed_precision", precision=precision)
    elif precision == "no":
        # Under DeepSpeed, the DeepSpeed config decides the dtype of the weights.
        account.leaves_dtype_to_script = kind != "DEEPSPEED"
        if written is not None:
            account.note("mixed_precision", "resolved", "the script chooses the dtype")
        if account.leaves_dtype_to_script:
            account.warn(
                "There is no mixed precision, so the model trains in the dtype that the script loads it in. "
                "from_pretrained takes that from the model's config.",
                "precision",
            )


def block_of(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config[name] if isinstance(config.get(name), dict) else {}


def read(account: Account, config: dict[str, Any]) -> None:
    """Read everything but a deepspeed_config block that is in use."""
    kind = choice(account, "distributed_type", config.get("distributed_type", "NO"), _BACKENDS)
    account.backend = _BACKENDS.get(kind or "")
    # Such a file does nothing except under accelerate, which trains differently from a plain loop.
    account.defaults["driver"] = "accelerate"
    _account_for_top_level_keys(account, config, kind)
    if kind and "distributed_type" in config:
        account.note("distributed_type", "applied", "chooses the backend")
    _read_precision(account, config.get("mixed_precision"), kind)
    if kind == "FSDP":
        accelerate_fsdp_import.read(account, block_of(config, "fsdp_config"))
    _read_parallelism(account, block_of(config, "parallelism_config"))
    _read_processes(account, config)
    if kind == "NO":
        account.settings["ranks"] = 1
        account.warn("distributed_type is NO, so this is one process and nothing is sharded.", "ranks")
