"""`lightning-prof tune` and `run --apply`: the only code that changes how a job trains."""
