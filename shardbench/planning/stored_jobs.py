"""Turn a stored case back into a job. A result is data from anywhere, so nothing in it is trusted."""

import shlex

from shardbench.backends.registry import BACKENDS, require_backends
from shardbench.documents import flatten, show
from shardbench.errors import UserError
from shardbench.interop.deepspeed_import import PASSED_KEYS
from shardbench.planning import scripts
from shardbench.planning.resolve import usual_accumulation
from shardbench.redact import PLACEHOLDER
from shardbench.schema.job import Job
from shardbench.schema.record import Case
from shardbench.schema.validation import validate
from shardbench.schema.values import is_function_reference


def job_of(case: Case, as_observed: bool = False) -> Job:
    """A script's job is the one that starts it again, or with `as_observed` the scenario that is most like it."""
    known = Job.model_fields.keys() - Job.PER_LAUNCH_KEYS
    settings = case.settings
    if settings.get("script"):
        settings = scripts.nearest_settings(case) if as_observed else scripts.launch_settings(case)
    try:
        job = validate(Job, {key: value for key, value in settings.items() if key in known})
        require_backends([job.backend])
    except UserError as error:
        raise UserError(f"The result's case '{case.name}' cannot be used. {error} Run the scenario again.") from None
    if "accumulation" not in case.settings:
        # Format 1 began without this key, and such a job ran with the usual value.
        job = job.model_copy(update={"accumulation": usual_accumulation(job, BACKENDS[job.backend])})
    if "given" not in case.settings:
        # Nor did it say who set what, so every value that is not a default counts as the user's.
        job = job.model_copy(update={"given": sorted(job.model_dump(exclude_defaults=True))})
    return job


def has_earlier_tuning(case: Case) -> bool:
    """Matched tuning changed in the release that began to store `given`."""
    return case.job.tuning == "matched" and "given" not in case.settings


def redacted_keys(job: Job) -> list[str]:
    return [key for key, value in flatten(job.model_dump(exclude={"facts"})).items() if PLACEHOLDER.search(show(value))]


def what_needs_trust(job: Job) -> str | None:
    """What running the job would do that a plain transformers model does not, as the end of "It would ..."."""
    if job.script:
        return f"run {shlex.join([job.script.path, *job.script.arguments])}"
    if is_function_reference(job.model):
        return f"import and call {job.model}"
    if job.trust_remote_code:
        return "run the model's own code, as it sets trust_remote_code"
    if isinstance(job.model, dict):
        for key, value in flatten(job.model).items():
            # transformers takes a Hub id in place of a kernel's name, and then downloads and runs that code.
            if "implementation" in key and "/" in show(value):
                return f"download and run the kernel {show(value)}"
    if unusual := sorted(job.deepspeed.keys() - PASSED_KEYS):
        return f"pass DeepSpeed the key {unusual[0]}, which can name a path or a service"
    return None
