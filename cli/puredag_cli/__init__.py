"""The `puredag` command."""
