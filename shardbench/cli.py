"""The command line: parse, call, print. Each command imports what it needs, so that `--help` is instant."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardbench import __version__
from shardbench.errors import UserError, suggest

if TYPE_CHECKING:
    from shardbench.result import Result

app = typer.Typer(
    help="Run one model under DeepSpeed ZeRO, fairscale FSDP and torch FSDP, and compare memory and step time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

TEXT_FORMATS = ("table", "md", "csv", "json")
REPORT_FORMATS = (*TEXT_FORMATS, "html", "github-benchmark", "pytest-benchmark")
_RESULT_HELP = "A run's folder, or its result.json."
Scenario = Annotated[
    str, typer.Argument(metavar="SCENARIO", help="A built-in name, a YAML file, a Hugging Face model id or a folder.")
]
Backends = Annotated[
    str | None, typer.Option(metavar="A,B", help="Any of ds, fairscale, fsdp, fsdp2, ddp and device-map.")
]
Ranks = Annotated[int | None, typer.Option(metavar="N", help="Default: every visible GPU; else 2 on CPU, or 8.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a scenario key.")]
Vary = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="One case per value; several multiply.")]
Configs = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A DeepSpeed or accelerate config to run.")]
Repeats = Annotated[int | None, typer.Option(metavar="N", help="Launches per case. Default: 5 on GPUs, 3 on CPU.")]
GpuMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of each GPU, such as 40GiB.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the run's folder is created.")]
Format = Annotated[str, typer.Option("--format", metavar="FORMAT", help="table, md, csv or json.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="How long a launch may make no progress.")]


def _choice(word: str, choices: Sequence[str]) -> str:
    if word.lower() not in choices:
        raise UserError(f"There is no format '{word}'. {suggest(word, choices)}")
    return word.lower()


def _notice(text: str) -> None:
    print(text, file=sys.stderr)


def _version(asked: bool) -> None:
    if asked:
        print(f"shardbench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    scenario: Scenario,
    backends: Backends = None,
    ranks: Ranks = None,
    mode: Annotated[
        str, typer.Option("--mode", metavar="MODE", help="auto, gpu, emulated, cpu or predicted.")
    ] = "auto",
    settings: Settings = None,
    vary: Vary = None,
    config: Configs = None,
    repeats: Repeats = None,
    gpu_memory: GpuMemory = None,
    out: Out = Path("results"),
    form: Format = "table",
    timeout: Timeout = None,
) -> None:
    """Run a scenario under each backend, and compare them."""
    from shardbench.commands import api
    from shardbench.launcher import cluster
    from shardbench.launcher.fork_server import ForkServer
    from shardbench.planning import flags

    form = _choice(form, TEXT_FORMATS)
    options = flags.command_line_settings(settings or [], backends, ranks)
    options |= {"mode": mode, "vary": flags.parse_variations(vary or []), "config": config or [], "repeats": repeats}
    options |= {"out": out, "timeout": timeout} | ({"gpu_memory": gpu_memory} if gpu_memory else {})
    if (seat := cluster.seat()) is None:
        _answer(lambda: api.run(scenario, **options), form)
    elif seat.rank == 0:
        with cluster.Lead(seat, out) as lead:
            _answer(lambda: api.run(scenario, server=lead, **options), form)
    else:
        with ForkServer() as server:
            cluster.Follower(seat, out, server).follow()


def _answer(work: "Callable[[], Result]", form: str) -> None:
    from shardbench.launcher.runner import Interrupted
    from shardbench.report import summary
    from shardbench.result import load

    try:
        result = work()
        code = 0 if result.ok and result.record.finished else 1
    except Interrupted as interruption:
        result, code = load(interruption.folder), 130
    _notice(
        f"Saved in {result.path}" + ("" if result.record.finished else "; `shardbench resume` can finish it") + "\n"
    )
    print(summary.render([result.record], form))
    raise typer.Exit(code)


@app.command()
def predict(
    scenario: Scenario,
    backends: Backends = None,
    ranks: Ranks = None,
    settings: Settings = None,
    vary: Vary = None,
    config: Configs = None,
    repeats: Repeats = None,
    gpu_memory: GpuMemory = None,
    out: Out = Path("results"),
    form: Format = "table",
    timeout: Timeout = None,
) -> None:
    """Predict GPU memory with no GPU: run, with --mode predicted."""
    run(scenario, backends, ranks, "predicted", settings, vary, config, repeats, gpu_memory, out, form, timeout)


@app.command()
def resume(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help=_RESULT_HELP)],
    form: Format = "table",
    timeout: Timeout = None,
) -> None:
    """Finish an interrupted run, without repeating its finished launches."""
    from shardbench.commands import api

    _answer(lambda: api.resume(result, timeout=timeout), _choice(form, TEXT_FORMATS))


@app.command()
def fit(
    scenario: Scenario,
    gpu_memory: Annotated[str, typer.Option(metavar="SIZE", help="The memory of each GPU, such as 40GiB.")],
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of each node.")] = None,
    ranks: Ranks = None,
    ranks_per_node: Annotated[int | None, typer.Option(metavar="N", help="Default: up to 8.")] = None,
    backends: Backends = None,
    settings: Settings = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The setup to start from.")] = None,
    out: Out = Path("results"),
    form: Format = "table",
) -> None:
    """Find the fastest setup that fits, without changing the training maths."""
    from shardbench.commands.fit import command
    from shardbench.planning import flags

    form, keys = _choice(form, TEXT_FORMATS), flags.command_line_settings(settings or [], backends, ranks)
    keys.pop("gpu_memory", None)
    keys |= {} if ranks_per_node is None else {"ranks_per_node": ranks_per_node}
    answer = command.fit(scenario, gpu_memory, host_memory=host_memory, config=config, out=out, **keys)
    _notice("\n".join([f"Saved in {answer.result.path}", *(answer.notes if form in ("csv", "json") else [""])]))
    print(answer.render(form))
    raise typer.Exit(0 if answer.setups else 1)


@app.command()
def report(
    results: Annotated[list[Path], typer.Argument(metavar="RESULT...", help=_RESULT_HELP)],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the figures and pages go.")] = None,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help=", ".join(REPORT_FORMATS))] = "table",
) -> None:
    """Draw the figures of stored results, and print or export their table."""
    from shardbench.report import benchmark_formats, summary
    from shardbench.result import load

    form, loaded = _choice(form, REPORT_FORMATS), list(map(load, results))
    runs = [result.record for result in loaded]
    # Drawing takes seconds, so a caller who only asks for an export is spared it.
    if out is None and form == "table":
        out = loaded[0].path / "report" if len(loaded) == 1 else Path("report")
    if out is not None or form == "html":
        from shardbench.report import bundle

        page = bundle.build(runs, out)
    if out is not None:
        _notice(f"Figures, report.html, report.md and summary.csv are in {out}\n")
    exporters = {
        "github-benchmark": benchmark_formats.github_benchmark,
        "pytest-benchmark": benchmark_formats.pytest_benchmark,
    }
    print(page if form == "html" else exporters[form](runs) if form in exporters else summary.render(runs, form))


@app.command()
def explain(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help=_RESULT_HELP)],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="table or md.")] = "table",
) -> None:
    """Say where the memory went, why the cases differ, and what to try."""
    from shardbench.report.explain import render
    from shardbench.result import load

    print(render(load(result).record, _choice(form, ("table", "md"))))


@app.command()
def compare(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help=_RESULT_HELP)],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help=_RESULT_HELP)],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on an inconclusive result too.")] = False,
    memory_threshold: Annotated[str, typer.Option(metavar="PERCENT", help="Memory growth that is allowed.")] = "1%",
    time_threshold: Annotated[str, typer.Option(metavar="PERCENT", help="Slowdown that is allowed.")] = "5%",
    form: Format = "table",
) -> None:
    """Gate a result against a baseline: exit 1 if memory or step time regressed."""
    from shardbench import result
    from shardbench.units import parse_share

    form = _choice(form, TEXT_FORMATS)
    comparison = result.compare(
        baseline, candidate, memory_threshold=parse_share(memory_threshold), time_threshold=parse_share(time_threshold)
    )
    print(comparison.render(form))
    if comparison.verdict == "inconclusive" and not strict:
        _notice("The result is inconclusive, which passes. --strict makes it fail.")
    raise typer.Exit(1 if comparison.regressed or (strict and comparison.inconclusive) else 0)


@app.command()
def dashboard(
    results: Annotated[Path, typer.Argument(metavar="RESULTS_DIR", help="A folder that holds runs' folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the site goes.")],
) -> None:
    """Build a static site that shows the history of a folder of results."""
    from shardbench.report.html.dashboard import build

    for message in build(results, out):
        _notice(f"Skipped: {message}")
    print(out / "index.html")


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A DeepSpeed or accelerate config.")],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="table, md or json.")] = "table",
) -> None:
    """Say what becomes of each key of a config file, and warn about its traps."""
    from shardbench.interop import importer
    from shardbench.report.inspection import render

    account = importer.read(file)
    print(render(account, _choice(form, ("table", "md", "json"))))
    if account.is_incomplete:
        raise UserError(f"{account.errors[0]} Correct the path, or inspect that file itself.")


@app.command()
def export(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help=_RESULT_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")],
    case: Annotated[
        str | None, typer.Option(metavar="NAME", help="One case. Default: each, in its own folder.")
    ] = None,
) -> None:
    """Write cases out as DeepSpeed and accelerate configs, and print their launch commands."""
    from shardbench.commands.export import select, write_cases
    from shardbench.schema import store

    cases, remarks = select(store.load(result), case)
    print("\n".join(write_cases(cases, out)))
    for remark in remarks:
        _notice(remark)


@app.command()
def validate(
    scenario: Scenario = "validation",
    minutes: Annotated[
        float, typer.Option(min=0.1, max=10_000, help="Stop after this long, and keep what finished.")
    ] = 8.5,
    out: Out = Path("results"),
    form: Format = "table",
) -> None:
    """Predict each case, measure it emulated on one GPU, and print the prediction's error."""
    from shardbench.commands import validate

    form = _choice(form, TEXT_FORMATS)
    predicted, measured = validate.run_both(scenario, minutes * 60, out)
    _notice(f"Saved in {predicted.path} and {measured.path}\n")
    print(validate.render(predicted.record, measured.record, form))
    raise typer.Exit(0 if measured.ok else 1)


@app.command("list")
def list_scenarios() -> None:
    """List the built-in scenarios, and those in ./scenarios."""
    from shardbench.planning import catalog

    descriptions = catalog.descriptions()
    for name, description in descriptions.items():
        print(f"{name:{max(map(len, descriptions))}}  {description}")


@app.command()
def doctor() -> None:
    """Check the GPUs, the libraries and the compilers, and say what each backend can do here."""
    from shardbench.commands import doctor

    report, healthy = doctor.examine()
    print(report)
    raise typer.Exit(0 if healthy else 1)


def main() -> None:
    # A scheduler's or a CI runner's request to stop keeps what finished, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="shardbench")
    except UserError as error:
        _notice(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has left, as `head` does. Python would report it again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
