"""Trials (short, timed, sandboxed runs of a script), their statistics, and the search that `tune` makes with them."""
