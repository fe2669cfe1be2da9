"""Write a case out as files that its libraries accept, with the command that launches it."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from shardbench.backends.limits import why_unsupported
from shardbench.errors import UserError, suggest
from shardbench.files import write
from shardbench.interop import accelerate_export, deepspeed_export
from shardbench.schema.job import WEIGHT_DECAY, Job
from shardbench.schema.record import Case, Run
from shardbench.schema.scenario import Options
from shardbench.schema.store import slug
from shardbench.schema.validation import validate


def _trainer_flags(job: Job) -> list[str]:
    flags = [
        f"--per_device_train_batch_size {job.batch_size}",
        f"--gradient_accumulation_steps {job.grad_accum}",
        f"--learning_rate {job.learning_rate}",
        f"--weight_decay {WEIGHT_DECAY}",
        f"--max_grad_norm {job.grad_clip or 0}",
    ]
    if job.grad_accum > 1 and job.backend != "ds" and (job.offload == "none" or job.backend == "fsdp2"):
        # Otherwise each rank would keep full gradients while accumulating.
        flags.append(
            "--accelerator_config "
            + shlex.quote(json.dumps({"gradient_accumulation_kwargs": {"sync_each_batch": True}}))
        )
    # With FSDP the accelerate file turns checkpointing on.
    checkpointing = job.activation_checkpointing and job.backend in ("ds", "ddp")
    precision = {"bfloat16": ["--bf16 true"], "float16": ["--fp16 true"]}.get(job.compute_dtype, [])
    return (
        flags
        + (precision if job.precision != "pure-bf16" or job.backend == "ds" else [])
        + ["--gradient_checkpointing true"] * checkpointing
    )


def _caveats(job: Job) -> list[str]:
    caveats = []
    if job.backend == "fairscale":
        caveats.append("accelerate has no fairscale, so accelerate.yaml is the nearest FSDP1 setup.")
    if job.precision == "pure-bf16" and job.backend != "ds":
        caveats.append("Load the model in bfloat16: accelerate has no key for pure-bf16.")
    if job.nodes > 1:
        caveats.append("Add --machine_rank, --main_process_ip and --main_process_port on each machine.")
    return caveats


def _launch_script(job: Job) -> str:
    options = ['--config_file "$here/accelerate.yaml"'] + ['--deepspeed_config_file "$here/ds_config.json"'] * (
        job.backend == "ds"
    )
    command = " \\\n  ".join([f"exec accelerate launch {' '.join(options)}", '"${@:-train.py}"', *_trainer_flags(job)])
    comments = ["usage: sh launch.sh SCRIPT [ARGUMENT...], for a script that reads TrainingArguments", *_caveats(job)]
    return "\n".join(["#!/bin/sh", *(f"# {line}" for line in comments), 'here=$(dirname "$0")', command, ""])


def scenario_of(job: Job) -> dict[str, Any]:
    limit = {"gpu_memory": job.gpu_memory} if job.gpu_memory else {}
    return (
        {"backends": [job.backend], "ranks": job.ranks}
        | limit
        | job.model_dump(include=set(Options.model_fields), exclude_defaults=True)
        | {"optimizer_kernel": job.optimizer_kernel}
    )


def files_of(job: Job) -> dict[str, str]:
    files = {
        "scenario.yaml": yaml.safe_dump(scenario_of(job), sort_keys=False),
        "accelerate.yaml": yaml.safe_dump(accelerate_export.to_config(job), sort_keys=False),
        "launch.sh": _launch_script(job),
    }
    as_deepspeed = job.model_copy(update={"backend": "ds", "stage": 0 if job.backend == "ddp" else job.stage})
    if job.backend == "ds" or not why_unsupported(as_deepspeed):
        files["ds_config.json"] = json.dumps(deepspeed_export.to_config(as_deepspeed), indent=2) + "\n"
    return files


def select(run: Run, name: str | None) -> tuple[list[Case], list[str]]:
    """The cases that ended ok, or the named one however it ended, with a remark on each that did not."""
    cases = [case for case in run.cases if name in (None, case.name)]
    if not cases:
        raise UserError(f"The result has no case '{name}'. {suggest(name, [case.name for case in run.cases])}")
    failed = [case for case in cases if case.status != "ok"]
    if name is None:
        if len(failed) == len(cases):
            raise UserError("No case ended ok. To export one regardless, name it with --case.")
        remarks = [f"{case.name} ended {case.status}, and is left out." for case in failed]
        return [case for case in cases if case.status == "ok"], remarks
    if cases[0].status == "unsupported":
        raise UserError(f"{name} is unsupported, so no config describes it. {cases[0].reason}")
    return cases, [f"{name} ended {case.status}. {case.reason}" for case in failed]


def write_cases(cases: Sequence[Case], out: Path) -> list[str]:
    """Each case in a folder of its own, or a lone one in `out` itself. Returns their launch commands."""
    folders = [slug(case.name) for case in cases]
    contents: dict[Path, bytes] = {}
    commands = []
    for number, (case, folder) in enumerate(zip(cases, folders, strict=True), 1):
        job = validate(Job, {key: value for key, value in case.settings.items() if key in Job.model_fields})
        place = out if len(cases) == 1 else out / (folder if folders.count(folder) == 1 else f"{folder}-{number}")
        contents |= {place / name: content.encode() for name, content in files_of(job).items()}
        commands.append(f"sh {shlex.quote(str(place / 'launch.sh'))} train.py")
    # Users' own configs go by these names too.
    for path, content in contents.items():
        if path.is_file() and path.read_bytes() != content:
            raise UserError(f"{path} exists, and would be overwritten. Move it, or choose another folder with --out.")
    for path, content in contents.items():
        write(path, content)
    return commands
