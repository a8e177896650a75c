"""Rewrites a regex from JavaScript's or Python's syntax in that of Rust, which llguidance reads."""

import re
from collections.abc import Iterator

from deployments.frontend.workers import check_job

_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|x\w\w|[pPux]\{[\w= ]*\}|c[A-Za-z]|0[0-7]{0,2}|.)"
_OUTSIDE = re.compile(rf"{_ESCAPE}|\[\^?\]|\[\^?|\(\?(?:<?[=!]|P=|:)|\{{\d*,\d+\}}|\{{\d+,?\}}|[\w ]+|.", re.S)
_INSIDE = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.S)
_UNSUPPORTED = re.compile(r"\(\?(?:<?[=!]|P=)|\\[bBk1-9]")  # look-arounds, word boundaries and back-references
_SAME_ESCAPE = re.compile(r"\\(?:[dDsSwWafnrtvAz]|[pPuxU].*)")
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP].*")
_RENAMED = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", r"\Z": r"\z"}


def portable_regex(pattern: str) -> str:
    """Raises `ValueError` for what llguidance cannot follow."""
    return "".join(_tokens(pattern))


def has_inner_anchor(pattern: str) -> bool:
    """Whether a `^` or `$` may have something before or after it. llguidance follows only some of those."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token[0] if token[0] in "()^$" else "x")
    return any("^" in each.lstrip("(^") or "$" in each.rstrip(")$") for each in map("".join, branches))


def _tokens(pattern: str) -> Iterator[str]:
    """A whole class of characters is one token."""
    position = 0
    while found := _OUTSIDE.match(pattern, position):
        check_job()
        token, position = found[0], found.end()
        if _UNSUPPORTED.fullmatch(token):
            raise ValueError(f"look-arounds, word boundaries and back-references, such as {token}, are not supported")
        # Python reads `[^]a]` as one class. In JavaScript it would end with a stray bracket.
        if token in ("[]", "[^]") and re.compile(r"[^\[\]]*\]").match(pattern, position):
            token, position = token[:-1], position - 1
        if token in ("[", "[^"):
            members, position = _members(pattern, position)
            yield f"{token}{members}]"
        elif token in _RENAMED:
            yield _RENAMED[token]
        else:
            yield _escape(token) if token[0] == "\\" else token.replace("{,", "{0,")


def _members(pattern: str, start: int) -> tuple[str, int]:
    """A class's contents, and where the pattern goes on. Rust nests classes, and has operators such as `&&` in them."""
    members: list[str] = []
    for found in _INSIDE.finditer(pattern, start):
        if (token := found[0]) == "]" and members:
            return _with_ranges(members), found.end()
        members.append(token)
    raise ValueError("a [ is never closed")


def _with_ranges(members: list[str]) -> str:
    written, number = [], 0
    while number < len(members):
        first, *rest = members[number : number + 3]
        is_range = len(rest) == 2 and rest[0] == "-" and not any(map(_CLASS_ESCAPE.fullmatch, (first, rest[1])))
        written.append(f"{_member(first)}-{_member(rest[1])}" if is_range else _member(first))
        number += 3 if is_range else 1
    return "".join(written)


def _member(token: str) -> str:
    if token == r"\b":
        return r"\x08"
    return _escape(token) if token[0] == "\\" else "\\" + token if token in ("[", "]", "&", "~", "-", "^") else token


def _escape(token: str) -> str:
    if re.fullmatch(r"\\u[dD][89a-fA-F]\w\w", token):
        raise ValueError(f"{token} is half of a character")
    if re.fullmatch(r"(\\u\w{4}){2}", token):
        code = ord(bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be"))
    elif token[1:2] == "0":
        code = int(token[1:], 8)
    elif re.fullmatch(r"\\c.", token):
        code = ord(token[2]) % 32
    elif len(token) == 1 or _SAME_ESCAPE.fullmatch(token):
        return token
    elif token[1].isascii() and token[1].isalpha():  # such as \h or \Q, to which other dialects give a meaning
        raise ValueError(f"{token} is not supported")
    else:
        code = ord(token[1])  # any other escaped character stands for itself, though Rust gives some a meaning
    return rf"\x{{{code:x}}}"
