"""Where a shell script lets a command's exit status go."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Iterator, Sequence

from trainlaunch.model.facts import Handling, Process

_TOKEN = re.compile(
    r"""\#[^\n]*|\|\||&&|\|&?|[;\n)]|[$<>]?\("""
    r"""|(?:[<>]&|&>|(?![$<>]\()[^\s;&|()'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+|&""",
    re.DOTALL,
)
_CONDITIONS = {"if", "elif", "while", "until"}
_KEYWORDS = {*_CONDITIONS, "then", "else", "do", "!", "time", "{"}
# These may stand between `command &` and its `wait`.
_BOOKKEEPING = r"\w+=|(echo|trap|done|fi|)$"


@dataclass
class _ShellCommand:
    """A simple command, with the keywords before it and the operator after it."""

    keywords: list[str]
    words: list[str]
    #: What has opened each group that it is in, such as "{" or "$(".
    groups: list[str]
    operator: str = ";"

    @property
    def name(self) -> str:
        return self.words[0] if self.words else ""

    @property
    def fails_the_script(self) -> bool:
        return self.name in ("exit", "false", "return") and self.words[1:2] != ["0"]


class ShellScript:
    """As much of a shell's syntax as says where a command's status goes."""

    def __init__(self, text: str, options: Sequence[str] = ()) -> None:
        self._commands = list(_split_commands(text))
        self._options = [word for word in options[:4] if len(word) < 12]
        self._functions = set(re.findall(r"(?m)^[ \t]*(?:function +)?([\w-]+) *\(\)", text))

    def handling(self, child: Process, *, has_crashed: bool = True) -> Handling:
        found = {self._handling(n, child, has_crashed) for n in self._best_matches(child)}
        if len(found) == 1:
            return found.pop()
        if found == {Handling.IGNORED, Handling.PASSED_ON}:
            return Handling.IGNORED
        return Handling.DETACHED if child.in_background else Handling.UNKNOWN

    def _best_matches(self, child: Process) -> list[int]:
        """The commands that fit the child's arguments best."""
        argv = {os.path.basename(word) for word in child.argv}
        form, code = child.program
        name = os.path.basename(code) if child.is_python or child.is_shell else child.name
        name = code.strip().partition("\n")[0][:40] if form == "code" and child.is_python else name
        scores = {}
        for index, command in enumerate(self._commands):
            words = [
                os.path.basename(word) for word in command.words if not re.search("[<>]", word)
            ]
            is_named = name in words or (form == "code" and any(name in w for w in command.words))
            # As in `python $SCRIPT`.
            may_be = any("$" in word for word in words[:3]) and bool(argv & set(words[:1]))
            if command.name not in ("echo", "printf", "chmod", "cp") and (is_named or may_be):
                misfits = sum(word not in argv and "$" not in word for word in words)
                scores[index] = is_named, len(argv.intersection(words)) - misfits
        return [index for index in scores if scores[index] == max(scores.values())]

    def _handling(self, index: int, child: Process, has_crashed: bool) -> Handling:
        commands, first, last = self._commands, index, index
        while first and commands[first - 1].operator in ("|", "&&", "||"):
            first -= 1
        while commands[last].operator in ("|", "&&", "||") and last + 1 < len(commands):
            last += 1
        groups = commands[index].groups
        if commands[last].operator == "&":
            return self._in_background(last)
        if child.in_background or ">(" in groups or "<(" in groups:
            return Handling.DETACHED
        if tested := self._if_tested(first, index, last):
            return tested
        if "$(" in groups or any("$(" in word or "`" in word for word in commands[index].words[:1]):
            return Handling.UNKNOWN
        if groups or commands[index].name in self._functions:
            return self._in_a_group()
        is_piped = commands[index].operator == "|" and not self._is_set("pipefail", index)
        is_chained = any(command.operator == "&&" for command in commands[index:last])
        if is_chained and not has_crashed and last + 1 < len(commands):
            return Handling.EXCUSED
        ends_script = last + 1 == len(commands) or commands[last + 1].words == ["exit"]
        passes_on = ends_script or (self._is_set("errexit", index) and not is_chained)
        return Handling.PASSED_ON if passes_on and not is_piped else Handling.IGNORED

    def _in_a_group(self) -> Handling:
        """For a function's or a subshell's command, and one that a function is given to run."""
        commands, end = self._commands, len(self._commands)
        if any(c.operator == "||" or self._tests_a_function(c) for c in commands):
            return Handling.UNKNOWN
        is_piped = any(c.operator == "|" and self._is_grouped(c) for c in commands)
        is_hidden = is_piped and not self._is_set("pipefail", end)
        passes_on = self._is_set("errexit", end) and not is_hidden
        return Handling.PASSED_ON if passes_on else Handling.IGNORED

    def _if_tested(self, first: int, index: int, last: int) -> Handling | None:
        """Where the script looks at the status, it passes that on if it may then exit."""
        commands = self._commands
        following = commands[last + 1 :]
        if any(command.operator == "||" for command in commands[index:last]):
            depth = len(commands[index].groups)
            end = next((n for n, c in enumerate(following) if len(c.groups) <= depth), None)
            reaction = [*commands[index + 1 : last + 1], *following[:end]]
            if any(command.fails_the_script for command in reaction):
                return Handling.PASSED_ON
        elif _CONDITIONS.intersection(commands[first].keywords):
            end = next((n for n, c in enumerate(following) if c.name in ("fi", "done")), None)
            reaction = following[:end]
        elif following and re.search(r"\$\{?(\?|PIPESTATUS)", " ".join(following[0].words)):
            # As in `status=$?; clean_up; exit $status`.
            kept = following[0].name.partition("=")[0]
            exits = (["exit", f"${kept}"], ["exit", f"${{{kept}}}"])
            if following[0].name == "exit" or following[-1].words in exits:
                return Handling.PASSED_ON
            if following[0].name in ("echo", "printf") or self._is_set("errexit", index):
                return None
            reaction = following
        else:
            return None
        may_exit = any(c.fails_the_script or c.name in self._functions for c in reaction)
        return Handling.UNKNOWN if may_exit else Handling.EXCUSED

    def _in_background(self, index: int) -> Handling:
        """A background command is the script's work only if the script waits for it alone."""
        in_background = [command for command in self._commands if command.operator == "&"]
        later = self._commands[index + 1 :]
        awaiting = next((c for c in later if not re.match(_BOOKKEEPING, c.name)), None)
        if len(in_background) > 1 or not awaiting or awaiting.name != "wait":
            return Handling.DETACHED
        return Handling.UNKNOWN if awaiting.words[1:] else Handling.IGNORED

    def _tests_a_function(self, command: _ShellCommand) -> bool:
        is_condition = bool(_CONDITIONS.intersection(command.keywords)) and command.name != "["
        reads_status = bool(command.groups) and "$?" in " ".join(command.words)
        return reads_status or (is_condition and self._is_grouped(command))

    def _is_grouped(self, command: _ShellCommand) -> bool:
        return command.name in self._functions or bool(command.groups)

    def _is_set(self, option: str, index: int) -> bool:
        settings = [self._options, *(c.words for c in self._commands[:index] if c.name == "set")]
        letter, is_set = "e" if option == "errexit" else " ", False
        for words in settings:
            for before, word in zip(["", *words], words):
                if word == option or re.fullmatch(rf"[-+][a-zA-Z]*{letter}[a-zA-Z]*", word):
                    is_set = (before if word == option else word).startswith("-")
        return is_set


def _split_commands(text: str) -> Iterator[_ShellCommand]:
    groups: list[str] = []
    command, previous = _ShellCommand([], [], []), None
    for token in _TOKEN.findall(text.replace("\\\n", " ") + "\n"):
        is_closing = token == ")" or (token == "}" and not command.words)
        if token.startswith("#"):
            continue
        if token in ("(", "$(", "<(", ">(") or (token == "{" and not command.words):
            if command.words:
                yield (previous := command)
            groups.append(token)
            command = _ShellCommand([] if command.words else command.keywords, [], list(groups))
        elif is_closing or token in (";", "\n", "&", "&&", "||", "|", "|&"):
            operator = ";" if is_closing or token == "\n" else token.replace("|&", "|")
            if command.words:
                command.operator = operator
                yield (previous := command)
            elif previous and operator != ";":
                # It follows a group, and stands for that group's last command.
                previous.operator = operator
            del groups[len(groups) - is_closing :]
            command = _ShellCommand([], [], list(groups))
        elif token in _KEYWORDS and not command.words:
            command.keywords.append(token)
        else:
            is_quoted = token[0] == token[-1] and token[0] in "'\""
            command.words.append(token[1:-1] if is_quoted else token)
