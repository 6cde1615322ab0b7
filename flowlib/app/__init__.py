"""The `flowlib` command."""
