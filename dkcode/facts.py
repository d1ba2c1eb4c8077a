"""Named values, as lines of text or as an HTML table."""

from html import escape
from typing import Any


def as_text(facts: dict[str, Any]) -> str:
    width = max(map(len, facts))
    lines = (f"{name.replace('_', ' '):{width}}  {_readable(v)}" for name, v in facts.items())
    # Names from users' files must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def as_html(title: str, facts: dict[str, Any]) -> str:
    cell = 'style="text-align:left;padding:1px 14px 1px 0"'
    rows = "".join(
        f"<tr><th {cell}>{escape(name.replace('_', ' '))}</th>"
        f"<td {cell}>{escape(_readable(value))}</td></tr>"
        for name, value in facts.items()
    )
    caption = f'<caption style="text-align:left;font-weight:bold">{escape(title)}</caption>'
    return f'<table style="margin-left:0">{caption * bool(title)}{rows}</table>'


def _readable(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " × ".join(map(_readable, value))
    if isinstance(value, dict):
        return ", ".join(f"{name}={setting}" for name, setting in value.items()) or "defaults"
    if isinstance(value, list):
        return ", ".join(map(str, value[:8])) + f" and {len(value) - 8:,} more" * (len(value) > 8)
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return str(value)
