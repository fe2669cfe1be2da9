"""The notes on what `fit` searched, and what it did not."""

from collections.abc import Sequence

from shardbench.commands.fit.search import Search
from shardbench.commands.fit.space import LEVERS, SEARCHED_KEYS, SPLIT_KEYS, Space
from shardbench.units import join, plural


def _coverage(spaces: Sequence[Space], predictions: int, is_stopped: bool) -> str:
    searched = [key for key in SEARCHED_KEYS if any(key not in space.fixed_keys() for space in spaces)]
    searched += [key for lever, (key, _) in LEVERS.items() if any(lever in space.open_levers for space in spaces)]
    made = plural(predictions, "prediction")
    setups = plural(sum(len(space.candidates) for space in spaces), "setup")
    opening = f"It made {made} while searching {setups}" if is_stopped else f"{made} covered {setups}"
    return f"{opening} of {join([*searched, 'the micro-batch'])}. Any of these keys that --set gives is kept."


def _names(spaces: Sequence[Space]) -> str:
    return join(list(dict.fromkeys(space.draft.name for space in spaces)))


def describe(searches: Sequence[Search], predictions: int, is_stopped: bool) -> list[str]:
    spaces = [space for search in searches for space in search.spaces]
    lines = [_coverage(spaces, predictions, is_stopped)]
    tried = [trial.space for search in searches for trial in search.tried]
    splits = [key for key in SPLIT_KEYS if any(space.has_searched_split(key) for space in tried)]
    if splits:
        lines.append(f"It also tried {join(splits)} where nothing else fitted, or that promised to be faster.")
    if any(space.job.compile for space in spaces):
        lines.append("The search went by the eager figures. Compiled, more setups may fit, and their order may differ.")
    if any(space.job.facts.lacks_sdpa and space.job.attention is None for space in spaces):
        lines.append(
            "This model falls back to eager attention, which keeps a matrix of scores for every head. With "
            "--set attention=flash_attention_2, it could need far less memory."
        )
    if through_trainer := [space for space in spaces if space.launch_settings.get("driver") == "trainer"]:
        lines.append(
            f"{_names(through_trainer)} ran through Trainer. For a loop of your own, give --set driver=native."
        )
    return lines
