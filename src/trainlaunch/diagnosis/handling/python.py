"""Where a Python script lets a subprocess's exit status go."""

from __future__ import annotations

import ast
import functools
from typing import Iterator, Sequence

from trainlaunch.model.facts import Handling, Process

_STARTERS = {
    "os": ("system",),
    "subprocess": ("call", "check_call", "check_output", "Popen", "run"),
}
_LOOPS = (ast.For, ast.While)


@functools.lru_cache(maxsize=8)
def python_script(text: str) -> PythonScript:
    return PythonScript(text)


class PythonScript:
    """The calls by which a Python file starts processes, and what it does with their results."""

    def __init__(self, text: str) -> None:
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            tree = ast.parse("")
        self._nodes = list(ast.walk(tree))
        self._parents = {one: node for node in self._nodes for one in ast.iter_child_nodes(node)}
        self._attributes = {node.attr for node in self._nodes if isinstance(node, ast.Attribute)}
        self._endings_after = functools.lru_cache(maxsize=None)(self._find_endings)
        names = self._starter_names()
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        self._calls = {call: names[name] for call in calls if (name := _dotted(call.func)) in names}

    def handling(self, below: Sequence[Process], *, is_rank: bool, trains: bool) -> Handling:
        """``below`` is the process that has failed, and then its ancestors below this script."""
        calls = self._calls_for(below)
        if not calls:
            joins_blindly = "join" in self._attributes and "exitcode" not in self._attributes
            is_process = "Process" in map(_last_name, self._nodes)
            return (
                Handling.IGNORED if is_rank and is_process and joins_blindly else Handling.EXAMINED
            )
        found = {self._handling(call, is_rank=is_rank, trains=trains) for call in calls}
        return found.pop() if len(found) == 1 else Handling.EXAMINED

    def reacts_to(self, below: Sequence[Process], line: int) -> bool:
        """Whether the ``raise`` or exit on that line depends on the child's status."""
        endings = self._endings_after(*self._calls_for(below))
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in endings)

    def _find_endings(self, *calls: ast.Call) -> list[ast.stmt]:
        """The statements that end the script, or raise, depending on the result of those calls."""
        results: set[str] = set()

        def uses_result(node: ast.AST) -> bool:
            return any(
                part in calls or _dotted(part) in results or _last_name(part) == "exitcode"
                for part in ast.walk(node)
            )

        # Twice, for `process = Popen(...)` and then `status = process.wait()`.
        for node in self._nodes * 2:
            if isinstance(node, ast.Assign) and uses_result(node.value):
                results.update(filter(None, map(_dotted, node.targets)))
            elif isinstance(node, ast.withitem) and node.optional_vars and uses_result(node):
                results.add(_dotted(node.optional_vars))
        endings: list[ast.stmt] = []
        for node in self._nodes:
            if isinstance(node, ast.Assert):
                deciding: list[ast.AST] = [node.test]
            elif isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and _is_exit(node)):
                tests = [above.test for above in self._above(node) if isinstance(above, ast.If)]
                deciding = [*tests[:1], *([node] if _is_exit(node) else [])]
            else:
                continue
            if any(map(uses_result, deciding)):
                endings.append(node)
        return endings

    def _handling(self, call: ast.Call, *, is_rank: bool, trains: bool) -> Handling:
        function, options = self._calls[call], {keyword.arg for keyword in call.keywords}
        # What runs in a loop or under a time limit is more likely a trial or generated code.
        if "timeout" in options or any(isinstance(above, _LOOPS) for above in self._above(call)):
            return Handling.EXAMINED
        checks = [_constants(keyword.value) for keyword in call.keywords if keyword.arg == "check"]
        if function.startswith("check_") or checks == [[True]] or self._endings_after(call):
            catches = any(isinstance(node, ast.ExceptHandler) for node in self._nodes)
            is_guarded = any(
                isinstance(above, (ast.Try, ast.FunctionDef)) for above in self._above(call)
            )
            return Handling.EXAMINED if catches and is_guarded else Handling.PASSED_ON
        if function == "Popen":
            waits = [
                n for n in self._nodes if isinstance(n, ast.Call) and _last_name(n.func) == "wait"
            ]
            is_blind = all(map(self._is_statement, waits)) and not self._attributes & {
                "returncode",
                "poll",
            }
            return Handling.IGNORED if is_rank and waits and is_blind else Handling.EXAMINED
        if not self._is_statement(call):
            return Handling.EXAMINED
        # To leave out `check` is subprocess's way to say `|| true`, unless the child trains.
        if not (trains or function == "system"):
            return Handling.EXCUSED
        # We would not hear of the success of a later Python that loads no framework.
        later = [other for other in self._calls if other.lineno > call.lineno]
        has_more = any(".py" in str(_constants(other)) for other in later)
        return Handling.UNKNOWN if has_more and not trains else Handling.IGNORED

    def _calls_for(self, below: Sequence[Process]) -> list[ast.Call]:
        """The calls that name one of the processes, or else those that may start anything."""
        names = [p.program[1][:40] if p.program[0] == "code" else p.title for p in below]
        texts = {call: " ".join(map(str, _constants(*call.args[:1]))) for call in self._calls}
        named = [call for call in texts if any(name and name in texts[call] for name in names)]
        return named or [
            call
            for call in texts
            if ".py" not in texts[call]
            and any(isinstance(part, ast.Name) for word in call.args[:1] for part in ast.walk(word))
        ]

    def _starter_names(self) -> dict[str, str]:
        """The functions that start a process, by the names under which this file knows them."""
        names = {}
        for node in self._nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    known_as = alias.asname or alias.name
                    if isinstance(node, ast.Import):
                        names.update({f"{known_as}.{f}": f for f in _STARTERS.get(alias.name, ())})
                    elif alias.name in _STARTERS.get(getattr(node, "module", ""), ()):
                        names[known_as] = alias.name
        return names

    def _is_statement(self, call: ast.AST) -> bool:
        return isinstance(self._parents[call], ast.Expr)

    def _above(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


def _is_exit(node: ast.AST) -> bool:
    return any(_last_name(part) in ("exit", "_exit", "SystemExit") for part in ast.walk(node))


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _last_name(node: ast.AST) -> str:
    return _dotted(node).rpartition(".")[2]


def _constants(*nodes: ast.AST) -> list[object]:
    return [
        part.value for node in nodes for part in ast.walk(node) if isinstance(part, ast.Constant)
    ]
