"""Take a recipe's keys one by one, so that each ends up applied, explained or refused."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardbench.documents import flatten, merge, nest, show
from shardbench.interop.imported_config import ImportedConfig, ModelLoading
from shardbench.schema.scenario import Scenario
from shardbench.schema.values import is_function_reference

_OFF: tuple[Any, ...] = (None, False, "", "none", "no", [], {})

# Each pattern matches a whole key. The values of such keys are never read, shown or stored.
Explanations = Sequence[tuple[str, str]]
_NEVER_ACTED_ON: Explanations = (
    (
        r".*dataset.*|data_.*|dataloader_.*|.*shuffl.*|streaming.*|val_.*size|test_split_size|remove_unused_columns",
        "data sets are never opened: the batches are synthetic",
    ),
    (
        r".*template.*|tokenizer_.*|.*_tokenizer|(pad|eos|bos|unk)_token|(default_)?system(_message|_prompt)?",
        "no text is tokenized",
    ),
    (
        r"(use_)?(wandb|mlflow|comet|swanlab|trackio|tensorboard|otel|gradio).*|report_to|run_name|project"
        r"|log(ging)?_.*|.*profil.*|disable_tqdm|debug|include_.*|skip_memory_metrics",
        "nothing is logged or reported to a service",
    ),
    (r".*hub.*|hf_.*|token|use_auth_token|.*_(api_key|secret)", "nothing is uploaded, and no credential is read"),
    (
        r"(overwrite_)?output_dir|saves?_.*|.*resume_from_checkpoints?|.*cache(_dir)?|load_best_model_at_end",
        "a file's paths are never used, and nothing is saved",
    ),
    (
        r"evals?_.*|.*_eval(_.*)?|evaluation_strategy|metric_for_best_model|greater_is_better|early_stopping_.*"
        r"|do_predict|predict.*|generation_.*",
        "only training steps are run, so evaluation's memory is not counted",
    ),
    (
        r"warmup_.*|lr_.*|cosine_.*|.*epochs|max_steps|weight_decay|adam_(beta|eps).*|seed|neftune_noise_alpha",
        "it changes the values that are trained, and not the memory",
    ),
    (r"local_rank|ddp_(timeout|backend)|master_(addr|port)", "a file's addresses, ports and devices are never used"),
    (r"trust_remote_code", "a recipe cannot make a model's own code run; --set trust_remote_code=true does"),
    (r"tf32", "TF32 changes only the speed of fp32 arithmetic, and torch's default is kept"),
    (r"do_train", "the job is taken to train"),
)


def _explanation(key: str, table: Explanations) -> str | None:
    return next((text for pattern, text in table if re.fullmatch(pattern, key)), None)


class RecipeReader:
    def __init__(self, imported: ImportedConfig, config: Mapping[str, Any]) -> None:
        self.imported = imported
        self.config = dict(config)
        self.loading = imported.loading = ModelLoading()
        # The file's own DeepSpeed or FSDP settings, and the accelerate config that it names.
        self.sharding: ImportedConfig | None = None
        self.launcher: ImportedConfig | None = None
        # The keys that the project's reader asked about, which a misspelt key is held against.
        self._known: set[str] = set()

    def value(self, key: str, default: Any = None) -> Any:
        """All three projects read an empty value as the default."""
        self._known.add(key)
        return default if self.config.get(key) is None else self.config[key]

    def has(self, key: str) -> bool:
        return self.value(key) is not None

    def is_on(self, key: str) -> bool:
        return self.value(key) not in _OFF

    def first(self, *keys: str) -> str:
        """Of a key's spellings, the one that the file uses."""
        used = [key for key in keys if self.has(key)] or list(keys)
        for other in used[1:]:
            self.note(other, "inert", f"{used[0]} decides")
        return used[0]

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.value(key, default)
        if value not in (True, False):
            self.imported.reject(key, "rejected", "it must be true or false")
            return default
        return bool(value)

    def count(self, key: str, default: int) -> int:
        value = self.value(key, default)
        if type(value) is not int or value < 1:
            self.imported.reject(key, "rejected", "it must be a positive whole number")
            return default
        return value

    def word(self, key: str, default: str) -> str:
        return str(self.value(key, default)).strip().lower()

    def names(self, key: str) -> list[str]:
        value = self.value(key, [])
        return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]

    def open_block(self, name: str) -> None:
        """Make a block's keys readable as `name.key`, so that each is accounted for."""
        block = self.value(name)
        if isinstance(block, dict) and block:
            del self.config[name]
            self.config |= flatten(block, f"{name}.")
        elif self.is_on(name):
            self.imported.reject(name, "rejected", "it must be a block of keys")

    def note(self, key: str, outcome: Any, detail: str) -> None:
        if self.has(key) and not self._is_refused(key):
            self.imported.note(key, outcome, detail)

    def _is_refused(self, key: str) -> bool:
        return any(error.startswith(f"{key}: ") for error in self.imported.errors)

    def set(self, key: str, **settings: Any) -> None:
        """What a key decides. If the file lacks the key, the settings are the project's defaults."""
        if not self.has(key):
            self.default(**settings)
        elif not self._is_refused(key):
            self.imported.settings = merge(self.imported.settings, settings)
            self.note(key, "applied", ", ".join(f"{name}={show(value)}" for name, value in flatten(settings).items()))

    def default(self, **settings: Any) -> None:
        self.imported.defaults = merge(self.imported.defaults, settings)

    def copy(self, key: str, setting: str, default: Any = None) -> None:
        """For a key that means what one of ours does. `setting` may be dotted."""
        if (value := self.value(key, default)) is not None:
            self.set(key, **nest(setting, value))

    def refuse(self, key: str, reason: str, instead: str | None = None) -> None:
        """`instead` is a KEY=VALUE for --set. Giving that key on the command line lifts the refusal."""
        next_step = f"--set {instead} runs the nearest job" if instead else "remove it to run the job without it"
        self.imported.reject(key, "no equivalent", f"{reason}; {next_step}", instead and instead.partition("=")[0])

    def leave_out(self, key: str, what: str) -> None:
        """For what only saves memory, so that the job without it is a safe bound."""
        if self.is_on(key):
            self.note(key, "no equivalent", f"it runs without {what}, and so may need more memory than the real job")

    def find(self, name: str, is_there: Any = os.path.isfile) -> Path | None:
        """The projects look in the working directory, which for their own examples is a folder above the file."""
        if "\0" in name:
            return None
        for folder in (Path(), *self.imported.path.absolute().parents):
            path = os.path.abspath(folder / os.path.expanduser(name))  # noqa: PTH100, PTH111
            if is_there(path):
                return Path(path)
        return None

    def read_model(self, key: str) -> None:
        name = str(self.value(key, "")).strip()
        if not name:
            self.imported.reject(key, "rejected", "the file names no model; give one with --set model=NAME", "model")
        elif is_function_reference(name) or "://" in name:
            self.imported.reject(key, "rejected", "it must be a Hub id or a model's folder", "model")
        else:
            folder = self.find(name, lambda path: os.path.isfile(f"{path}/config.json"))  # noqa: PTH113
            self.set(key, model=str(folder or name))

    def account_for_the_rest(self, refused: Explanations, inert: Explanations) -> None:
        """`refused` has the keys that change memory in a way that we lack, and `inert` those that do not change it."""
        known = set(self._known)
        for key in [key for key in self.config if key not in self.imported.keys]:
            if self.config[key] is None:
                self.imported.note(key, "inert", "empty")
            elif self.is_on(key) and (feature := _explanation(key, refused)):
                self.refuse(key, f"shardbench cannot reproduce {feature}")
            elif key not in known and (likely := self._likely_spelling(key)):
                detail = f"{self.imported.library} has no such key; the likely spelling is {likely}"
                self.imported.reject(key, "misspelt", detail)
            elif reason := _explanation(key, [*inert, *_NEVER_ACTED_ON]):
                self.note(key, "inert", reason)
            elif key in known:
                self.note(key, "inert", "not used with these settings")
            elif not self.is_on(key):
                self.note(key, "inert", "off")
            else:
                self._note_unknown(key)
        in_the_files_order = {key: self.imported.keys[key] for key in self.config}
        self.imported.keys = in_the_files_order | self.imported.keys

    def _likely_spelling(self, key: str) -> str | None:
        """The projects have many keys that are nearly alike, so only a slip of one letter or so counts."""
        absent = [name for name in self._known if name not in self.config and abs(len(name) - len(key)) < 2]
        return next(iter(difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.88)), None)

    def _note_unknown(self, key: str) -> None:
        project = self.imported.library
        if key in Scenario.model_fields:
            detail = f"it is a scenario key, and this file is read as {project}'s; give it as --set {key}=VALUE"
            self.imported.reject(key, "rejected", detail, key)
        else:
            self.note(key, "no equivalent", f"shardbench does not know it as a key of {project}")
            self.imported.warn(f"{key} is not known, so whatever it does to memory is not counted.")
