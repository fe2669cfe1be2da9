"""The files that a job writes while it runs: where they go, and whether there is room."""

import shutil
from pathlib import Path

from shardbench.errors import UserError
from shardbench.schema.job import Job
from shardbench.units import format_bytes


def work_bytes(job: Job) -> int:
    """An upper bound on checkpoints: fp32 weights, and for a sharded one also Adam's moments and a 16-bit copy."""
    if not job.mode_info.is_measured or (job.checkpoint == "none" and not job.max_memory):
        return 0
    return 4 * job.facts.parameters + (10 * job.facts.trainable_parameters if job.checkpoint == "sharded" else 0)


def _require(folder: Path, size: int, purpose: str, key: str) -> None:
    existing = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise UserError(
            f"{purpose} may need {format_bytes(size)} in {folder}, which has {format_bytes(free)} free. "
            f"Choose another folder with --set {key}=DIR."
        )


def require_room(job: Job, out: Path) -> None:
    if job.offload == "nvme":
        if not (job.nvme_path and Path(job.nvme_path).is_dir()):
            raise UserError(
                "NVMe offload needs a folder on that drive, which exists. Give it with --set nvme_path=DIR."
            )
        _require(Path(job.nvme_path), 20 * job.facts.parameters, "NVMe offload", "nvme_path")
    if size := work_bytes(job):
        _require(Path(job.checkpoint_dir or out), size, "The checkpoint", "checkpoint_dir")
