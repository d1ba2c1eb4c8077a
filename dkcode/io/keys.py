"""The keys of task graphs."""

from collections.abc import Hashable
from typing import Any
from uuid import uuid4

Graph = dict[Hashable, Any]


def unique_name(prefix: str) -> str:
    """Name a group of tasks. A token of the inputs would go stale when a store is rewritten."""
    return f"{prefix}-{uuid4().hex}"
