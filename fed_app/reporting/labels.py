"""Formats client ids, names and other untrusted text for display."""

from collections.abc import Mapping


def escape_text(text: str) -> str:
    """Replace each character that a terminal could interpret by its escape sequence."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_client(client: str, names: Mapping[str, str]) -> str:
    """Return the id `client`, followed by its name if it has one."""
    return escape_text(f"{client} ({names[client]})" if client in names else client)
