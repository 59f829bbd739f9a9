"""Hides secret-looking values in the launcher's own log and in failure reasons."""

from __future__ import annotations

import functools
import re
from typing import Any, Iterator, Mapping

from trainlaunch.model.environment import Environment

MASK = "******"
# Replacing shorter values wherever they occur would shred unrelated text.
_SHORTEST_SECRET = 4

_SECRET_WORDS = {"apikey", "credential", "credentials", "creds", "passphrase", "passwd", "secret"}
_SECRET_ENDINGS = ("password", "secret", "secretkey", "accesskey", "authorization", "dbpwd")
# These say where a secret is, or how it is used, and not what it is.
_ABOUT_A_SECRET = {"arn", "dir", "enabled", "file", "length", "name", "path", "type"}
_KEY_KINDS = {"access", "account", "api", "auth", "encryption", "license", "private", "signing"}
_KEY_KINDS |= {"comet", "gh", "github", "gitlab", "hf", "hub", "neptune", "openai", "ssh", "wandb"}
_TEXT_TOKENS = {"bos", "cls", "end", "eos", "image", "mask", "max", "min", "next", "num", "pad"}
_TEXT_TOKENS |= {"per", "sep", "special", "start", "stop", "unk"}

_URL_CREDENTIALS = r"(?<=://)(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]{1,256})(?=@)"
# NAME=, "NAME": and --NAME, each with the value that follows. The value is not consumed, because
# it may hold more of the same, as in url=https://host/?token=abc.
_NAMED_VALUE = (
    r"""(?<![\w.-])(?:([\w.-]{1,256})(?:["']:\s*["']?|=["']?)|(--[\w.-]{1,256}) ["']?(?!--))"""
    r"""(?=([^\s"'&,{}]{1,4096}))"""
)


@functools.lru_cache(maxsize=1024)
def looks_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    if any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words):
        return True
    # As in hftoken and hf_token_write.
    joined = {*words, *(first + second for first, second in zip(words, words[1:]))}
    if any(kind + part in joined for kind in _KEY_KINDS for part in ("token", "pat")):
        return True
    before, last = ["", *words][-2:]
    if last == "token":
        return before not in _TEXT_TOKENS
    if last == "key":
        return before in _KEY_KINDS
    return last == "signature" or (last in ("pass", "pwd") and before in ("db", "mysql", "user"))


class Masker:
    """Learns the job's secrets by their names, then hides them wherever they appear."""

    def __init__(self, *sources: Mapping[str, Any]) -> None:
        found = {secret for source in sources for secret in _secrets(source, False)}
        # Tracebacks show values through repr(), and commands through shell quoting.
        found |= {repr(secret)[1:-1] for secret in found}
        found |= {secret.replace("'", "'\"'\"'") for secret in found}
        self._secrets = sorted(found, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        if "://" in text:
            text = re.sub(_URL_CREDENTIALS, MASK, text)
        pieces, position = [], 0
        for start, end in _named_secrets(text):
            if start >= position:
                pieces += [text[position:start], MASK]
                position = end
        return "".join(pieces) + text[position:]


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    for match in re.finditer(_NAMED_VALUE, text):
        if looks_secret(match[1] or match[2]):
            yield match.span(3)


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or looks_secret(str(name)))
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _secrets(inner, secret)
    elif value is not None and not isinstance(value, bool):
        text = str(value)
        if secret:
            candidates = [text, *text.splitlines()]
        elif "://" in text or "=" in text or '":' in text:
            candidates = [c.partition(":")[2] for c in re.findall(_URL_CREDENTIALS, text)]
            candidates += [text[start:end] for start, end in _named_secrets(text)]
        else:
            return
        for candidate in candidates:
            if len(candidate) >= _SHORTEST_SECRET and candidate.lower() not in ("true", "false"):
                yield candidate


def masker(env: Environment) -> Masker:
    """Masks the secrets among a job's variables and hyperparameters."""
    return Masker(
        env.variables, env.hyperparameters, env.framework_parameters, env.hyperparameters_as_typed
    )
