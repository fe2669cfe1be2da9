"""Variations on a real result, for testing its readers."""

from shardbench import store


def scaled(run, case, *, memory=1.0, time=1.0):
    """A copy in which one case takes more memory or time."""
    run = run.model_copy(deep=True)
    for launch in next(each for each in run.cases if each.name == case).launches:
        for step in (step for rank in launch.ranks for step in rank.steps):
            step.seconds = step.seconds and step.seconds * time
            for reading in step.phases.values():
                reading.peak_allocated_bytes = reading.peak_allocated_bytes and int(
                    reading.peak_allocated_bytes * memory
                )
    return run


def steady(run, mode=None):
    """A copy whose launches all take nearly the same time."""
    run = run.model_copy(deep=True)
    for case in run.cases:
        case.mode = mode or case.mode
        case.launches = [launch.model_copy(deep=True) for launch in (case.launches * 5)[:5]]
        for number, launch in enumerate(case.launches):
            for step in (step for rank in launch.ranks for step in rank.steps):
                step.seconds = 0.1 + 0.0005 * number
    return run


def saved(run, folder):
    folder.mkdir(parents=True)
    store.save(run, folder)
    return folder
