"""The library's messages name Python's arguments. Here they come to name flags."""

import re
from collections.abc import Collection

_PARTS = re.compile(
    r"""
    (?<!\w) (?: '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" )  # the user's text, as repr writes it
    | (?<![^\s(]) (?P<format>Format\()? (?P<name>\w+) = (?:True)? (?(format)\))
      (?= [,;:.)]* (?:\s|$) )
    """,
    re.VERBOSE,
)


def with_flags(message: str, flags: Collection[str]) -> str:
    """Turn `drop=`, `uniform=True` and `Format(decimal=)` into those of the flags that exist."""

    def flag(part: re.Match[str]) -> str:
        named = f"--{part['name'] or ''}".replace("_", "-")
        return named if named in flags else part[0]

    return _PARTS.sub(flag, message)
