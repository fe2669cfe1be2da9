"""The files that `fit` writes beside its result."""

import shlex
from pathlib import Path

from shardbench.commands import export
from shardbench.commands.fit.recommendation import HardwareRecommendation, Recommendation
from shardbench.interop.trainer_export import trainer_is_likely_to_fail
from shardbench.planning import stored_jobs
from shardbench.schema import store


def _export(answer: Recommendation, folder: Path) -> list[str]:
    """Only files for the setups that were checked are written, and none for their nearest equivalents."""
    winner, *others = answer.result.record.cases
    written = export.write_cases([winner], folder / "winner", allow_nearest=False)
    command = written.commands[0]
    job = stored_jobs.job_of(winner)
    if job.driver == "native" and trainer_is_likely_to_fail(job):
        command = f"shardbench run {shlex.quote(str(folder / 'winner/scenario.yaml'))}"
    best = "best setup so far" if answer.is_stopped else "winner"
    lines = [*written.remarks, f"The {best} is in {folder / 'winner'}. Launch it with: {command}"]
    for case, setup in zip(others, answer.setups[1:], strict=True):
        if setup.roles:
            own_folder = folder / store.slug(setup.roles[0]).lower()
            export.write_cases([case], own_folder, allow_nearest=False)
            lines.append(f"{case.name} is in {own_folder}.")
    return lines


def write(answer: Recommendation, folder: Path) -> None:
    """The answer gets a note for each."""
    if answer.setups:
        answer.notes.extend(_export(answer, folder))
    has_hours = isinstance(answer, HardwareRecommendation) and any(row["hours"] for row in answer.rows())
    if has_hours and not answer.is_stopped:
        from shardbench.report.figures import gallery

        gallery.save(answer.plot(), folder / "cost.png")
        answer.notes.append(f"{folder / 'cost.png'} plots these setups.")
