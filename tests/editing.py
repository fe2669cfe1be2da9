"""Variations on a real result, for testing its readers."""

from shardbench.schema import store
from shardbench.schema.record import Run


def edited(run, edit):
    """A copy in which `edit(case, launch number, step)` has changed each step, as plain data."""
    data = run.model_dump()
    for case in data["cases"]:
        for number, launch in enumerate(case["launches"]):
            for step in (step for rank in launch["ranks"] for step in rank["steps"]):
                edit(case, number, step)
    return Run.model_validate(data)


def scaled(run, name, *, memory=1.0, time=1.0):
    """A copy in which one case takes more memory or time."""

    def scale(case, number, step):
        if case["name"] == name:
            step["seconds"] = step["seconds"] and step["seconds"] * time
            for reading in step["phases"].values():
                reading["peak_allocated_bytes"] = reading["peak_allocated_bytes"] and int(
                    reading["peak_allocated_bytes"] * memory
                )

    return edited(run, scale)


def steady(run, mode=None):
    """A copy with five launches a case, which all take nearly the same time."""
    cases = [
        case.model_copy(update={"launches": (case.launches * 5)[:5], "mode": mode or case.mode}) for case in run.cases
    ]
    return edited(
        run.model_copy(update={"cases": cases}), lambda case, number, step: step.update(seconds=0.1 + 0.0005 * number)
    )


def saved(run, folder):
    folder.mkdir(parents=True)
    store.save(run, folder)
    return folder
