"""The hot path, which logs actions' start and stop events, and the fold, which aggregates them into totals."""
