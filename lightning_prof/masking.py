"""Hide passwords, tokens and keys in the text that is stored or shown. People attach reports to bug reports."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

MASK = "***"
_MAX_SOURCE_CHARS = 160
_MAX_SCANNED_CHARS = 4000  # far more than is shown, so that truncating leaves no half of a secret
_MIN_SECRET_CHARS = 8  # shorter values of variables are not searched for in other text

_TOKENS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|github_pat|npm|wandb_v1|[sr]k_live|gsk|r8)_(?=\w*[A-Z0-9])\w{20,}
      | (?:sk|glpat|xox[a-z]|xapp|pypi|nvapi)-(?=[\w-]*[A-Z0-9])[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | ya29\.[\w.-]{20,} | dapi[a-f0-9]{32}
      | eyJ[\w=-]{8,}(?:\.[\w=-]+){0,2}
      | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[^-]*
    )
    | (?<=[Bb]earer\ )[\w.~+/=-]{8,} | (?<=Basic\ )(?=\S*[0-9=])[A-Za-z0-9+/=]{12,}
    | (?<=hooks\.slack\.com/services/)[\w/]+ | (?<=/api/webhooks/)[\w/-]+ | (?<=/bot)\d{6,}:[\w-]{30,}""",
    re.VERBOSE,
)
_IN_URL = re.compile(r"""(://[^\s/:@"']{0,200}:)(?!\d{1,5}/)([^\s"']{1,500})(?=@)|(://)([^\s/:@"']{16,500})(?=@)""")
_NAME = r"(?<![\w-])(?P<name>[\w-]{1,80})"
_LITERAL = r"""(?P<quote>\\?["'])(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n]))+)"""
# name = "...", name: str = "...", ["name"] = "...", "name": "...", get("NAME", "..."), auth=("user", "...")
_ASSIGNMENT = (
    r"""(?:\\?["']\]?)?\s*(?::\s*[\w\[\]| ]{1,30}=|==?|:|(?<=["']),|(?<=login)\()\s*(?:\(["'][^"']*["'],\s*)?"""
)
_ASSIGNED_LITERAL = re.compile(rf"{_NAME}(?P<how>{_ASSIGNMENT})[bfru]{{0,2}}(?:\"\"(?=\")|''(?='))?{_LITERAL}")
_ASSIGNED_WORD = re.compile(rf"""{_NAME}(?P<how>=|: | (?!-))(?P<value>[^\s"'&;,)\\]+)""")
_ANY_LITERAL = re.compile(r"""(["'])(?:(?!\1)(?:\\.|[^\\]))*\1?|#.*""")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IN_A_COMMAND = re.compile(r"""(\b(?:curl\b.{0,200}?\s(?:-u|--user)[ =]?[^\s:]+:|mysql\w*\b.{0,200}?\s-p))[^\s"'{$]+""")
# A word that is no name, number, path or file. It counts as a secret where it follows the mention of one.
_RANDOM = re.compile(
    r"(?<![\w./{$-])(?![a-z]+\d*(?:[_-]\d*(?:[a-z]+\d*)?)*(?![\w-]))"
    r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{10,}(?![\w/(-]|\.\w)"
)
_HOLDS_A_TOKEN = re.compile(r"(^|_)token_", re.IGNORECASE)
_NEARBY = 60  # characters
_ALWAYS_SECRET = re.compile(r"passw(or)?d|passphrase|secret|api_?key|authorization|credential|(auth|access|api)token")
_SECRET_AT_THE_END = {"key", "token", "auth", "pass", "pwd", "pw", "sig", "signature", "cookie", "login"}
_NO_SECRET_AFTER = {"pad", "eos", "bos", "sos", "unk", "sep", "cls", "mask", "special", "forward", "backward", "first"}
_NO_SECRET_AFTER |= {"sort", "by", "image", "label", "text", "input", "target", "monitor", "metric", "loss"}


def masked(text: str) -> str:
    """Mask secrets in free text, such as an error message, a command's output or a trace's header."""
    for value in _known_secrets():
        text = text.replace(value, MASK)
    return _mask_assignments(_ASSIGNED_WORD, _masked_by_pattern(text))


@functools.lru_cache(maxsize=4096)
def masked_name(name: str) -> str:
    """Mask secrets in the name of a range or an action. Cached, since it may be called in every step."""
    return _mask_assignments(_ASSIGNED_WORD, _masked_by_pattern(name[:_MAX_SCANNED_CHARS]))


def masked_source(line: str) -> str:
    """Mask secrets in a line of code. Only literals and comments can hold one, so `key=len` stays as it is."""
    return _ANY_LITERAL.sub(lambda literal: masked(literal[0]), _masked_by_pattern(line))


def masked_within(data: Any) -> Any:
    """Mask every string in nested dicts and lists. Any of them may be source code, so all are treated as such."""
    if isinstance(data, dict):
        return {key: masked_within(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [each if type(each) is int else masked_within(each) for each in data]
    return masked_source(data) if isinstance(data, str) else data


def masked_command(command: Sequence[str]) -> list[str]:
    shown = []
    for before, argument in zip(["", *command], command, strict=False):
        name, equals, _ = argument.partition("=")
        if _takes_a_secret(before) and not argument.startswith("--"):
            shown.append(MASK)
        else:
            shown.append(f"{name}={MASK}" if equals and _is_secret(name) else masked(argument))
    return shown


def shown_source(text: str) -> str:
    """A line of code as reports show it: stripped, masked and truncated."""
    return masked_source(text.strip()[:_MAX_SCANNED_CHARS])[:_MAX_SOURCE_CHARS]


def _masked_by_pattern(text: str) -> str:
    text = _IN_URL.sub(_masked_in_url, _TOKENS.sub(MASK, text))
    return _mask_assignments(
        _ASSIGNED_LITERAL, _RANDOM.sub(_masked_after_a_mention, _IN_A_COMMAND.sub(rf"\1{MASK}", text))
    )


def _masked_after_a_mention(word: re.Match[str]) -> str:
    """Mask a random-looking word if a secret's name comes shortly before it on the same line.

    This covers the many ways to pass a value, as in `getenv("TOKEN") or "..."` and "Invalid API key: ...".
    """
    before = word.string[max(0, word.start() - _NEARBY) : word.start()].rpartition("\n")[2]
    is_mentioned = any(_is_secret(name) or _HOLDS_A_TOKEN.search(name) for name in re.findall(r"[\w-]+", before))
    is_a_name = word.string.startswith("=", word.end()) or (word[0].isupper() and "_" in word[0])
    return MASK if is_mentioned and not (is_a_name and _is_secret(word[0])) else word[0]


def _masked_in_url(match: re.Match[str]) -> str:
    return match[0] if (match[2] or match[4]).startswith(("{", "$")) else (match[1] or match[3]) + MASK


def _mask_assignments(pattern: re.Pattern[str], text: str) -> str:
    """Mask each value that is assigned to a secret's name. A value that is skipped may contain the next name."""
    start = 0
    while match := pattern.search(text, start):
        start = match.end("name")
        if _assigns_a_secret(match["name"], match["how"], match["value"], is_quoted="quote" in pattern.groupindex):
            text = text[: match.start("value")] + MASK + text[match.end("value") :]
            start = match.start("value") + len(MASK)
    return text


def _assigns_a_secret(name: str, how: str, value: str, is_quoted: bool) -> bool:
    if not _is_secret(name) or re.fullmatch(r"\{[^}]*\}|\$\{?\w+\}?|None|True|False|Bearer|Basic", value):
        return False
    if how == " ":
        return name.startswith("--")
    if how.rstrip().endswith(",") and "(" not in how:  # else each of a list of names would hide the next
        return name.isupper() or name.startswith("--")
    is_prose = how == ": " and not is_quoted and name.lower() in _SECRET_AT_THE_END  # "missing key: bias"
    return not is_prose


@functools.lru_cache(maxsize=1024)
def _is_secret(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    if _ALWAYS_SECRET.search("_".join(words)):
        return True
    return bool(_SECRET_AT_THE_END.intersection(words[-1:])) and not _NO_SECRET_AFTER.intersection(words[-2:-1])


def _takes_a_secret(argument: str) -> bool:
    return argument.startswith("-") and "=" not in argument and _is_secret(argument)


def _known_secrets() -> Iterator[str]:
    """The secrets of this process's environment and arguments, which an error may repeat without their names."""
    given = [*os.environ.copy().items(), *(each.partition("=")[::2] for each in sys.argv)]
    given += [pair for pair in zip(sys.argv, sys.argv[1:], strict=False) if _takes_a_secret(pair[0])]
    values = (value for name, value in given if len(value) >= _MIN_SECRET_CHARS and _is_secret(name))
    return (value for value in values if not os.path.exists(value))
