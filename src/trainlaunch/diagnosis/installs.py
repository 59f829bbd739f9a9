"""Finds the cause of a failed install in what pip or uv printed."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from trainlaunch.diagnosis.tracebacks import plain_lines

# The best account of a failure is in the first of these that is there.
_ERRORS = (
    # A compiler's first error. The build's own says only that the compiler failed.
    r"(?m)^ +(?P<it>\S+(?::\d+|\(\d+\)): (?:fatal )?error: .*)",
    # The last exception, in a traceback or without one.
    r"(?ms)\A.*^( *)Traceback \(most recent call last\):\n(?:\1 [^\n]*\n)+\1(?P<it>\w[^\n]*)",
    r"(?ms)\A.*^[ \u2500-\u257f>]*(?P<it>[\w.]+(?:Error|Exception|Unavailable): [^\n]*)",
    # What pip quotes from a build, or from the pip that fetches a build's requirements.
    r"(?m)^ {4,}(?:ERROR|error): (?!Ignored the following)(?P<it>.*)",
    # uv's report and its causes, or the start of pip's.
    r"(?m)^(?: +\u00d7|error:) (?P<it>.*(?:\n +\S.*){0,5})",
    # pip lists the versions that it skipped as an error too.
    r"(?m)^(?P<it>ERROR: (?!Ignored the following).*)",
)
# These say only that a tool has failed. The tool's own words are in the first of those below.
_ABOUT_A_TOOL = (
    r"returned non-zero exit status|failed with exit (code|status)|did not run successfully"
    r"|backend returned an error|Git operation failed|Error compiling objects"
)
_TOOLS_ERRORS = (
    r"(?m)^ +(?P<it>CMake Error.*(?:\n +\S.*){0,3})",
    r"(?m)^ +(?P<it>(?:\S*ld|ssh|remote): (?!warning).*|\S*sh: .*not found)",
    r"(?m)^ +(?P<it>(?:\S+ ?: )?(?:fatal(?: error)?|[Ee]rror(?:\[E\d+\])?) ?: (?!subprocess-).*)",
    r"(?m)^ +(?P<it>[\w.]+Error: .*|make\S*: .*)",
    # The last line of the output that pip or uv quotes.
    r"(?m)^ +(?P<it>\S.*)\n +\[end of output\]",
    r"(?m)^ +\[stderr\]\n(?: {4}.*\n)* {4,}(?P<it>\S.*)",
)
# Trouble with an index explains only these errors. An extra index that is down is not fatal.
_NOT_FETCHED = (
    r"Could not find a version|not found in the package registry|Failed to (fetch|download)"
    r"|ConnectionPool|HTTP error"
)
_INDEX_TROUBLES = {
    "refused the credentials": r"\b40[13] (Client Error|Unauthorized|Forbidden)|HTTP error 40[13]",
    "has a certificate that is not trusted": r"certificate verify failed|invalid peer certificate",
    "has a name that DNS cannot resolve": r"failure in name resolution|Name or service not known"
    r"|dns error",
    "is failing": r"too many 5\d\d error responses|\b5\d\d (Server Error|Service Unavailable)",
    "cannot be reached": r"Connection (refused|reset)|Network is unreachable|No route to host"
    r"|timed out|ProxyError|SSLError",
}


def install_cause(errors: str) -> str:
    """One line that starts with the real cause, which the installers often bury or misname."""
    lines = plain_lines(errors)
    text = "\n".join(lines)
    error = _error_in(text) or (lines[-1] if lines else "")
    if "No space left on device" in text:
        return f"the disk is full. {error}"
    if re.search(_NOT_FETCHED, error) and (cause := _index_trouble(text)):
        # If another index has answered, the trouble may well be harmless.
        has_versions = re.search(r"from versions: \d", error)
        return f"{error}. Also, {cause}" if has_versions else f"{cause}. {error}"
    if needed := _python_needed(error, text):
        return f"the image has the wrong Python: a requirement needs {needed}. {error}"
    if built := re.search(r"Failed (?:building wheel for |to build `)([\w.-]+)", text):
        return f"{error} (while building {built[1]})"
    return error


def _error_in(text: str) -> str | None:
    error = next(_found(_ERRORS, text), None)
    if error and re.search(_ABOUT_A_TOOL, error):
        own = (
            words for words in _found(_TOOLS_ERRORS, text) if not re.search(_ABOUT_A_TOOL, words)
        )
        return next(own, error)
    # uv gives the innermost cause last.
    return error and ". ".join(reversed(error.split(" cause: ")))


def _found(patterns: Sequence[str], text: str) -> Iterator[str]:
    for pattern in patterns:
        for found in re.finditer(pattern, text):
            yield " ".join(re.sub(r"[\u2500-\u25ff]", "", found["it"]).split())


def _index_trouble(text: str) -> str | None:
    for trouble, pattern in _INDEX_TROUBLES.items():
        if found := re.search(pattern, text):
            # Several indexes may be named. The nearest before the end of that line is the one.
            line_end = (text + "\n").index("\n", found.end())
            hosts = re.findall(r"(?:host='|https?://(?:\S*@)?)([\w.-]+)", text[:line_end])
            index = f"the package index at {hosts[-1]}" if hosts else "the package index"
            return f"{index} {trouble} ({found[0]})"
    return None


def _python_needed(error: str, text: str) -> str | None:
    """Finds the Python that a requirement needs.

    pip says that it found no version, when it has skipped those for other Pythons.
    """
    if "(from versions: none)" in error:
        version = ""
    elif wanted := re.search(r"satisfies the requirement \S+?[=>~]=([\d.]*\d)", error):
        version = re.escape(wanted[1]) + r"\b"
    else:
        return None
    skipped = re.search(rf"[:;] {version}\S* Requires-Python ([^;\n]+)", text)
    return skipped[1] if skipped else None
