"""The `dkcode` command."""
