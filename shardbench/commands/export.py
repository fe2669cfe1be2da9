"""Write a case out as files that its libraries accept, with the command that launches it."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardbench.backends.limits import needs_unfused_optimizer, why_unsupported
from shardbench.backends.registry import BACKENDS
from shardbench.documents import without
from shardbench.errors import UserError, suggest
from shardbench.files import write
from shardbench.hardware import gpus
from shardbench.interop import accelerate_export, trainer_export
from shardbench.planning import stored_jobs
from shardbench.planning.resolve import usual_accumulation
from shardbench.report import labels
from shardbench.report.table import printable
from shardbench.schema.job import Job
from shardbench.schema.record import Case, Run
from shardbench.schema.scenario import Options
from shardbench.schema.store import slug
from shardbench.units import join


class Export(NamedTuple):
    files: dict[str, str]
    # What the user must know: what is missing, what the script must do, and what will differ from the case.
    remarks: list[str]


class Written(NamedTuple):
    commands: list[str]
    remarks: list[str]


def scenario_of(job: Job) -> dict[str, Any]:
    scenario: dict[str, Any] = {"backends": [job.backend], "ranks": job.ranks}
    # A prediction has a GPU even if none was named, and naming it now would add its memory as a limit.
    if job.gpu and "gpu" in job.given:
        card = gpus.find_card(job.gpu.name)
        is_in_catalogue = card is not None and card.gpu() == job.gpu
        scenario["gpu"] = job.gpu.name if is_in_catalogue else job.gpu.model_dump(mode="json", exclude_none=True)
    if job.gpu_memory:
        scenario["gpu_memory"] = job.gpu_memory
    scenario |= job.model_dump(include=set(Options.model_fields), exclude_defaults=True)
    # The defaults of these two follow from other keys.
    scenario |= {"optimizer_kernel": job.optimizer_kernel, "accumulation": job.accumulation}
    for key in stored_jobs.redacted_keys(job):
        scenario = without(scenario, key)
    return scenario


def _on_backend(job: Job, name: str) -> Job:
    """The nearest job on another backend."""
    backend = BACKENDS[name]
    stage: int = job.stage if BACKENDS[job.backend].stages else 0
    if backend.stages and stage not in backend.stages:
        stage = min((other for other in backend.stages if other > stage), default=stage)
    nearest = job.model_copy(update={"backend": name, "stage": stage})
    return nearest.model_copy(update={"accumulation": usual_accumulation(nearest, backend)})


def trainer_settings(job: Job) -> dict[str, Any]:
    """The scenario keys in which the launch differs from the job, because Trainer has no way to do as it did."""
    settings: dict[str, Any] = {"driver": "trainer", "checkpoint": "none"}
    under_trainer = job.model_copy(update=settings)
    if job.optimizer_kernel == "fused" and needs_unfused_optimizer(under_trainer):
        settings["optimizer_kernel"] = "foreach"
    # accelerate has no deferred init for FSDP. Loading on rank 0 is nearest, or every rank would hold a whole model.
    user_chose_init = job.driver != "native" and "init" in job.given
    is_deferred_fsdp = BACKENDS[job.backend].fsdp_version and job.init == "deferred" and not user_chose_init
    if is_deferred_fsdp and not why_unsupported(job.model_copy(update=settings | {"init": "rank0"})):
        settings["init"] = "rank0"
    return settings


def _why_no_launch(job: Job) -> str | None:
    if job.ranks % job.node_size:
        return f"accelerate needs as many ranks on every node, and {job.ranks} do not divide by {job.node_size}."
    return why_unsupported(job)


def _as_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2) + "\n"


def _as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False)


def _launch_files(job: Job, allow_nearest: bool) -> Export:
    remarks = []
    if allow_nearest and (nearest := BACKENDS[job.backend].nearest_in_accelerate):
        remarks.append(
            f"accelerate has no {job.backend}, so this launches the nearest {nearest} setup, which has not run."
        )
        job = _on_backend(job, nearest)
    changes = trainer_settings(job)
    launched = job.model_copy(update=changes)
    if reason := _why_no_launch(launched):
        if job.tensor_parallel > 1 and BACKENDS[job.backend].fsdp_version:
            remark = f"accelerate.yaml describes the mesh, but there is no launch.sh, as it would fail: {reason}"
            return Export({trainer_export.ACCELERATE_FILE: _as_yaml(accelerate_export.to_config(launched))}, [remark])
        return Export({}, [f"There is no accelerate.yaml or launch.sh, as they would launch another job: {reason}"])
    if "init" in changes:
        remarks.append("accelerate has no deferred init for FSDP, so rank 0 loads the whole model on its host.")
    if duties := trainer_export.left_to_the_script(job):
        remarks.append(f"The training script that you give to launch.sh must {join(duties)}.")
    remarks += trainer_export.differences(job)
    if job.nodes > 1:
        remarks.append(f"Run it on each of the {job.nodes} nodes, with MACHINE_RANK and MAIN_PROCESS_IP set.")
    for_file = launched.model_copy(
        update={"activation_checkpointing": trainer_export.accelerate_does_recomputation(job)}
    )
    files = {trainer_export.ACCELERATE_FILE: _as_yaml(accelerate_export.to_config(for_file))}
    deepspeed_file = None
    if BACKENDS[job.backend].uses_deepspeed_config:
        deepspeed_file = "ds_config_trainer.json"
        files[deepspeed_file] = _as_json(trainer_export.deepspeed_config(job, for_trainer=True))
    files["launch.sh"] = trainer_export.launch_script(launched, deepspeed_file, remarks)
    return Export(files, remarks)


def _deepspeed_file(job: Job, allow_nearest: bool) -> Export:
    backend = BACKENDS[job.backend]
    if backend.uses_deepspeed_config:
        return Export({"ds_config.json": _as_json(trainer_export.deepspeed_config(job))}, [])
    is_known_kind = backend.distributed_type or backend.nearest_in_accelerate
    nearest = _on_backend(job, next(name for name in BACKENDS if BACKENDS[name].uses_deepspeed_config))
    if not (allow_nearest and is_known_kind) or why_unsupported(nearest):
        return Export({}, [])
    remark = "ds_config.json is the nearest DeepSpeed setup, which has not run."
    return Export({"ds_config.json": _as_json(trainer_export.deepspeed_config(nearest))}, [remark])


def export_job(job: Job, allow_nearest: bool = True) -> Export:
    """With `allow_nearest`, a file for a library that the job did not use holds that library's nearest setup."""
    scenario = scenario_of(job)
    redacted = stored_jobs.redacted_keys(job)
    remarks = [
        f"{key} was redacted as a secret, so it is left out. Give it again with --set {key}=VALUE." for key in redacted
    ]
    comments = "".join(f"# {printable(remark)}\n" for remark in remarks)
    files = {"scenario.yaml": comments + yaml.safe_dump(scenario, sort_keys=False)}
    if any(key.startswith("deepspeed.") for key in redacted):
        job = job.model_copy(update={"deepspeed": scenario.get("deepspeed", {})})
    for part in (_launch_files(job, allow_nearest), _deepspeed_file(job, allow_nearest)):
        files |= part.files
        remarks += part.remarks
    return Export(files, remarks)


def select(run: Run, name: str | None) -> tuple[list[Case], list[str]]:
    """The cases that ended ok, or the named one however it ended, with a remark on each that did not."""
    cases = [case for case in run.cases if name in (None, case.name)]
    if not cases:
        raise UserError(f"The result has no case '{name}'. {suggest(name, [case.name for case in run.cases])}")
    if cases[0].settings.get("script"):
        raise UserError(
            "That result is of a training script, whose own flags and --config file launch it, so there is nothing to "
            "export. `shardbench explain` shows the settings that it ran with."
        )
    failed = [case for case in cases if case.status != "ok"]
    if name is None:
        if len(failed) == len(cases):
            raise UserError("No case ended ok. To export one regardless, name it with --case.")
        remarks = [f"{case.name} is left out: {labels.status(case)}." for case in failed]
        return [case for case in cases if case.status == "ok"], remarks
    if cases[0].status == "unsupported":
        raise UserError(f"{name} is unsupported, so no config describes it. {cases[0].reason}")
    return cases, [f"{name}: {labels.status_and_reason(case)}" for case in failed]


def write_cases(cases: Sequence[Case], out: Path, allow_nearest: bool = True) -> Written:
    """Each case goes in a folder of its own, but a single one goes in `out` itself."""
    names = [slug(case.name) for case in cases]
    contents: dict[Path, bytes] = {}
    written = Written([], [])
    for number, (case, name) in enumerate(zip(cases, names, strict=True), 1):
        folder = out
        if len(cases) > 1:
            folder = out / (name if names.count(name) == 1 else f"{name}-{number}")
        export = export_job(stored_jobs.job_of(case), allow_nearest)
        if stored_jobs.has_earlier_tuning(case):
            written.remarks.append(
                f"{case.name}: It ran under an earlier release's matched tuning, and these files hold today's, which "
                "differs for DeepSpeed. Run scenario.yaml to get their figures."
            )
        contents |= {folder / file: content.encode() for file, content in export.files.items()}
        written.remarks.extend(f"{case.name}: {remark}" for remark in export.remarks)
        if "launch.sh" in export.files:
            written.commands.append(f"sh {shlex.quote(str(folder / 'launch.sh'))} train.py")
        else:
            written.commands.append(f"shardbench run {shlex.quote(str(folder / 'scenario.yaml'))}")
    # Users' own configs go by these names too.
    for path, content in contents.items():
        if path.is_file() and path.read_bytes() != content:
            raise UserError(f"{path} exists, and would be overwritten. Move it, or choose another folder with --out.")
    for path, content in contents.items():
        write(path, content)
    return written
