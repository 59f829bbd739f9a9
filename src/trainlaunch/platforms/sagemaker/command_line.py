"""The words after ``--``: hyperparameters, or a command line that reaches the script as it is."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Mapping, Sequence

from trainlaunch.model.errors import setting_key
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker.toolkit import is_for_script


@dataclass(frozen=True)
class _Piece(Record):
    """One word, or an option with its value."""

    words: Sequence[str]
    #: Empty unless the words are a ``--key value`` pair.
    name: str = ""
    value: str = ""


def read(words: Sequence[str], present: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The hyperparameters among the words, and the settings that carry a whole command line.

    ``present`` holds the hyperparameters so far. A replayed job's must still reach the script.
    """
    pieces = _split(words)
    pairs = {piece.name: piece.value for piece in pieces if piece.name}
    # A repeated option is no hyperparameter, unless a chosen style says that all are.
    may_repeat = setting_key("arg_style") in present
    if all(piece.name for piece in pieces) and (len(pairs) == len(pieces) or may_repeat):
        return pairs, {}
    taken = {name for name in pairs if name in present or not is_for_script(name)}
    rest = [word for piece in pieces if piece.name not in taken for word in piece.words]
    settings = {setting_key("args"): json.dumps(rest, ensure_ascii=False)}
    if any(map(is_for_script, present)) or setting_key("hyperparameters_file") in present:
        return {name: pairs[name] for name in pairs if name in taken}, settings
    return pairs, {setting_key("arg_style"): "none", **settings}


def _split(words: Sequence[str]) -> list[_Piece]:
    pieces: list[_Piece] = []
    start = 0
    while start < len(words):
        word, following = words[start], words[start + 1 : start + 3]
        if word == "--":
            return [*pieces, _Piece(words[start:])]
        name, equals, attached = word.lstrip("-").partition("=")
        # A hyperparameter has one dash only if its name has one letter.
        if not (name and re.match(r"--|-[^\d.](=|$)", word)):
            pieces.append(_Piece([word]))
        elif equals:
            pieces.append(_Piece([word], name, attached))
        elif _is_one_value(following) or (following and not is_for_script(name)):
            pieces.append(_Piece([word, following[0]], name, following[0]))
        else:
            pieces.append(_Piece([word]))
        start += len(pieces[-1].words)
    return pieces


def _is_one_value(following: Sequence[str]) -> bool:
    """Whether one value follows, as after ``--lr``, but not after ``--fp16`` or ``--ids``."""
    if not following or following[0].startswith("--"):
        return False
    return len(following) == 1 or following[1].startswith("-") or "=" in following[1]
