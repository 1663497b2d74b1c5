"""The `layerserve` command. Each command imports its heavy modules when it runs, so that `--help` starts fast."""

from layerserve.cli.app import main

__all__ = ["main"]
