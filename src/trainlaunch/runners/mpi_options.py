"""Merges the user's mpirun options with our defaults, so that none is given twice."""

from __future__ import annotations

import re
import shlex
from typing import Iterator, Mapping, Sequence

from trainlaunch.model.errors import LaunchError

_MCA = ("mca", "gmca", "omca", "prtemca", "pmixmca", "gpmixmca")

# Options that settle the same question, under the name of the one that we use.
_SAME_TOPIC = {
    "np": ("n", "c"),
    "host": ("H", "hosts", "hostfile", "machinefile", "f", "default-hostfile"),
    "bind-to": ("bind-to-core", "bind-to-socket", "cpu-set", "mca hwloc_base_binding_policy"),
    "map-by": (
        *("N", "npernode", "npersocket", "pernode", "ppr", "ppn", "bynode", "byslot", "bycore"),
        *("rankfile", "rf", "nolocal", "mca rmaps_base_mapping_policy"),
    ),
    "display": ("display-map", "display-devel-map"),
    "oversubscribe": ("nooversubscribe",),
    "genvnone": ("genvall",),
    "wdir": ("wd",),
}
_TOPIC = {alias: topic for topic, aliases in _SAME_TOPIC.items() for alias in aliases}

_RENAMED_IN_5 = (("orte_", "prte_"), ("plm_rsh_", "plm_ssh_"), ("btl_vader_", "btl_sm_"))
_RUNTIME_PARAMETERS = ("prte_", "plm_", "oob_", "odls_", "routed", "state_")


class UserOptions:
    """The user's options for mpirun, and the topics on which they replace our defaults."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self.topics: set[str] = set()
        #: Variables for the ranks. They are taken off the command line, which anyone can read.
        self.variables: dict[str, str] = {}
        self.directory: str | None = None

    def expanded(self, known: Mapping[str, str]) -> dict[str, str]:
        """The variables, with ``$NAME`` and ``${NAME}`` in their values replaced."""
        return {name: _expand(name, value, known) for name, value in self.variables.items()}

    @property
    def places_ranks(self) -> bool:
        return bool(self.topics & {"np", "host", "map-by"})


def _expand(name: str, value: str, known: Mapping[str, str]) -> str:
    is_list = name.endswith(("PATH", "PRELOAD"))

    def look_up(match: re.Match[str]) -> str:
        # Elsewhere an unknown name stays as it is, because it may be part of a password.
        return known.get(match[1] or match[2], "" if is_list else match[0])

    expanded = re.sub(r"\$(?:(\w+)|\{(\w+)\})", look_up, value)
    # An empty entry would stand for the working directory.
    return expanded.strip(":") if is_list and expanded != value else expanded


def parse(name: str, text: str, dialect: str) -> UserOptions:
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise LaunchError(f"{name} cannot be split as a shell would: {error}.") from None
    user = UserOptions()
    for word in words:
        if word == ":":
            raise LaunchError(f"{name} holds a lone ':', but a job runs one program. Remove it.")
        if not re.match(r"--?[A-Za-z]", word):
            user.words.append(word)
            continue
        option, equals, attached = word.lstrip("-").partition("=")

        def value(word: str = word, given: str | None = attached if equals else None) -> str:
            return _next(words, name, word) if given is None else given

        if option == "NCCL_DEBUG":
            user.variables[option] = value()
        elif option in ("x", "genv", "env"):
            variable, assigned, setting = value().partition("=")
            if assigned or option != "x":
                user.variables[variable] = setting if assigned else _next(words, name, word)
            elif dialect != "mpich":
                user.words += ["-x", variable]
        elif option in _MCA:
            parameter, setting = value(), _next(words, name, word)
            user.topics.add(_topic(f"mca {parameter}"))
            own = [f"--{option}", parameter, setting]
            user.words += mca(parameter, setting, dialect) if option == "mca" else own
        elif _topic(option) == "wdir":
            user.directory = value()
        else:
            user.topics.add(_topic(option))
            # Open MPI 5 reads -bind-to as a cluster of one-letter options.
            needs_two = dialect == "openmpi5" and len(option) > 2
            user.words.append("--" + word.lstrip("-") if needs_two else word)
    return user


def mca(parameter: str, value: str, dialect: str) -> list[str]:
    """Takes Open MPI 4's name for a parameter."""
    if dialect != "openmpi5":
        return ["--mca", parameter, value]
    parameter = _name_in_5(parameter)
    return ["--prtemca" if parameter.startswith(_RUNTIME_PARAMETERS) else "--mca", parameter, value]


def merge(
    defaults: Sequence[Sequence[str]], user: UserOptions, inherited: Mapping[str, str]
) -> list[str]:
    taken = set(user.topics)
    for variable in (*inherited, *user.variables):
        if variable.startswith(("OMPI_MCA_", "PRTE_MCA_")):
            taken.add(_topic("mca " + variable[len("OMPI_MCA_") :]))
    words: list[str] = []
    for default in defaults:
        option = default[0].lstrip("-")
        if _topic(f"mca {default[1]}" if option in _MCA else option) not in taken:
            words += default
    return words + user.words


def _topic(option: str) -> str:
    if option.startswith("mca "):
        # Open MPI refuses an include list beside an exclude list.
        option = "mca " + _name_in_5(option[4:]).replace("_if_exclude", "_if_include")
    return _TOPIC.get(option, option)


def _name_in_5(parameter: str) -> str:
    for old, new in _RENAMED_IN_5:
        if parameter.startswith(old):
            return new + parameter[len(old) :]
    return parameter


def _next(words: Iterator[str], name: str, option: str) -> str:
    word = next(words, None)
    if word is None:
        raise LaunchError(f"{name} ends before the value of {option}. Add the value.")
    return word
