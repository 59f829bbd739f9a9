"""The launcher's own settings: each one's type, default and parser."""

from __future__ import annotations

import json
import re
import shlex
import warnings
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Callable, Iterable, Mapping

from trainlaunch.model.errors import SETTING_PREFIX, LaunchError, suggest
from trainlaunch.model.hyperparameters import decode, to_integer, to_switch, unpassable, unwrap
from trainlaunch.model.record import Record

_Parser = Callable[[str, Any], Any]
ARGUMENT_STYLES = ("pairs", "equals", "flags", "json", "hydra", "split", "none")
_OTHER_NAMES = {
    **dict.fromkeys(("torchrun", "torch", "pytorch", "ddp", "fsdp"), "torch_distributed"),
    **dict.fromkeys(("accelerate", "deepspeed", "lightning"), "torch_distributed"),
    **dict.fromkeys(("mpirun", "mpiexec", "openmpi", "mpich", "horovod"), "mpi"),
    **dict.fromkeys(("mirrored", "mwms", "tfconfig"), "multi_worker_mirrored_strategy"),
    **dict.fromkeys(("smddp", "smdistributed", "dataparallel"), "smdataparallel"),
    "ps": "parameter_server",
    "jax": "direct",
}
_YEAR = 365 * 24 * 3600


def _seconds(name: str, value: Any) -> float:
    number = unwrap(value)
    if type(number) not in (int, float) or not 0 <= number <= _YEAR:
        raise LaunchError(f"{name} is {value!r}. Set it to a number of seconds, such as 60.")
    return float(number)


def _positive_seconds(name: str, value: Any) -> float:
    seconds = _seconds(name, value)
    if not seconds:
        raise LaunchError(f"{name} is {value!r}. Set it to more than 0 seconds.")
    return seconds


def _port(name: str, value: Any) -> int:
    return to_integer(name, value, 1, 65534)


def _text(name: str, value: Any) -> str:
    text = decode(value)
    return text if isinstance(text, str) else str(value)


def _options(name: str, value: Any) -> str:
    try:
        shlex.split(text := _text(name, value))
    except ValueError as error:
        raise LaunchError(f"{name} cannot be split as a shell would: {error}.") from None
    return text


def _verbatim(name: str, value: Any) -> str:
    return str(value)


def _words(name: str, value: Any) -> tuple[str, ...]:
    try:
        # Numbers keep their spelling.
        words = json.loads(_text(name, value), parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        words = value
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise LaunchError(f'{name} is {value!r}. Set it to a JSON list, such as ["fit", "-v"].')
    if problem := next(filter(None, map(unpassable, words)), None):
        raise LaunchError(f"A word of {name} cannot be an argument: {problem}. Remove it.")
    return tuple(words)


def _names(name: str, value: Any) -> tuple[str, ...]:
    text = str(unwrap(value))
    if re.search("[{}=]", text) or text.lower() in ("true", "false"):
        raise LaunchError(f"{name} is {value!r}. Set it to names, such as model_dir,region.")
    return tuple(re.findall(r"[^\s\[\]()'\",]+", text))


def one_of(*choices: str) -> _Parser:
    def parse(name: str, value: Any) -> str:
        text = str(unwrap(value)).strip().lower()
        if text not in choices:
            raise LaunchError(f"{name} is {value!r}. {suggest(text, choices)}")
        return text

    return parse


def distribution_name(name: str, value: Any, distributions: Iterable[str]) -> str:
    """Checks the name of a distribution. People often give that of its program or framework."""
    names = list(distributions)
    meant = _OTHER_NAMES.get(re.sub("[^a-z]", "", str(unwrap(value)).lower()))
    if meant in names:
        raise LaunchError(f"{name} is {value!r}. Did you mean {meant}?")
    return str(one_of(*names)(name, value))


def _count(name: str, value: Any) -> int:
    return to_integer(name, value, 0)


def _pattern(name: str, value: Any) -> str:
    text = _text(name, value)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            matches_nothing = re.compile(text).search("")
    except (re.error, OverflowError, RecursionError) as error:
        raise LaunchError(f"{name} is {text!r}, which is no regular expression: {error}.") from None
    if matches_nothing:
        raise LaunchError(f"{name} is {text!r}, which matches even an empty line. Narrow it.")
    if re.search("[\0\b\n\r]", text):
        raise LaunchError(
            f"{name} is {text!r}, which holds a control character. In Python, write it as r'...'."
        )
    return text


def _ranks(name: str, value: Any) -> tuple[range, ...]:
    spans = []
    for word in re.sub(r" *- *", "-", re.sub(r"[\[\]()'\",]", " ", str(unwrap(value)))).split():
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        spans.append(range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0))
    if not (spans and all(spans)):
        raise LaunchError(f"{name} is {value!r}. Set it to ranks, such as 0 or 0,8-15.")
    return tuple(spans)


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_as_text, value))
    if isinstance(value, range):
        return f"{value[0]}-{value[-1]}" if len(value) > 1 else f"{value[0]}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _setting(default: Any, parse: _Parser = _text, *, shown: bool = True) -> Any:
    return field(default=default, repr=shown, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings(Record):
    """The launcher's settings, with their defaults. A test holds docs/settings.rst to them."""

    #: Checked against the registry of runners when a job is loaded.
    distribution: str | None = _setting(None)
    framework: str | None = _setting(None, one_of("mxnet", "pytorch", "tensorflow"))
    tf_layout: str = _setting("master", one_of("master", "chief"))
    torchrun_options: str = _setting("", _options)
    ray_options: str = _setting("", _options)
    ray_head_options: str = _setting("", _options)
    requirements: str = _setting("requirements.txt")
    install_package: bool = _setting(True, to_switch)
    arg_style: str = _setting("pairs", one_of(*ARGUMENT_STYLES))
    arg_hyphens: bool = _setting(False, to_switch)
    drop_args: tuple[str, ...] = _setting((), _names)
    args: tuple[str, ...] = _setting((), _words)
    hyperparameters_file: str = _setting("")
    stop_grace: float = _setting(110, _seconds)
    hang_timeout: float = _setting(0, _seconds)
    startup_timeout: float = _setting(0, _seconds)
    progress_pattern: str = _setting("", _pattern)
    fail_pattern: str = _setting("", _pattern)
    quiet_notice: float = _setting(300, _seconds)
    profile: bool = _setting(True, to_switch)
    max_restarts: int = _setting(0, _count)
    max_requeues: int = _setting(10, _count)
    restart_on_hang: bool = _setting(False, to_switch)
    autosave: bool = _setting(False, to_switch)
    check_checkpoints: bool = _setting(True, to_switch)
    write_grace: float = _setting(60, _seconds)
    share_timeout: float = _setting(1800, _positive_seconds)
    rank_tags: bool = _setting(False, to_switch)
    log_ranks: tuple[range, ...] = _setting((), _ranks)
    progress_bar_interval: float = _setting(0, _seconds)
    report: bool = _setting(True, to_switch)
    require_model: bool = _setting(False, to_switch)
    trust_exit_status: bool = _setting(False, to_switch)
    watch: bool = _setting(True, to_switch)
    tie_hosts: bool = _setting(True, to_switch)
    peer_timeout: float = _setting(60, _seconds)
    join_timeout: float = _setting(900, _positive_seconds)
    probe_timeout: float = _setting(30, _positive_seconds)
    link_port: int = _setting(7700, _port)
    ssh_port: int = _setting(7722, _port)
    secret: str = _setting("", _verbatim, shown=False)
    secret_file: str = _setting("")

    def changed(self) -> dict[str, str]:
        """Those that are not at their defaults, as text. The secret is not among them."""
        own = ((one, getattr(self, one.name)) for one in fields(self) if one.repr)
        return {one.name: _as_text(value) for one, value in own if value != one.default}

    def without_watching(self) -> Settings:
        """The settings for a part of a job. Only the whole can hang, restart or lack a model."""
        return self.replace(
            hang_timeout=0,
            startup_timeout=0,
            quiet_notice=0,
            max_restarts=0,
            require_model=False,
            check_checkpoints=False,
        )


def parse_settings(
    hyperparameters: Mapping[str, Any],
    variables: Mapping[str, Any],
    distributions: Iterable[str],
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Finds the settings among hyperparameters and variables, and checks their names and values."""
    if SETTING_PREFIX + "secret" in map(str.lower, hyperparameters):
        variable = f"{SETTING_PREFIX.upper()}SECRET"
        raise LaunchError(
            f"{SETTING_PREFIX}secret must not be a hyperparameter. Set the variable {variable}, "
            f"or {variable}_FILE to hide it from those who can describe the job."
        )
    parsers = {field.name: field.metadata["parse"] for field in fields(Settings)}
    parsers["distribution"] = partial(distribution_name, distributions=distributions)
    given: dict[str, tuple[str, Any]] = {}
    for key, value in (*variables.items(), *hyperparameters.items()):
        if key.lower().startswith(SETTING_PREFIX):
            name = key[len(SETTING_PREFIX) :].lower()
            if name not in parsers:
                raise LaunchError(f"{key} is not a setting. {suggest(name, parsers)}")
            if value != "" and decode(value) not in (None, ""):
                given[name] = key, value
    values = {name: parsers[name](*given[name]) for name in given}
    settings = Settings(**{**(defaults or {}), **values})
    if settings.autosave and not settings.watch:
        raise LaunchError("autosave gets into the script with the watcher. Remove watch=false.")
    return settings
