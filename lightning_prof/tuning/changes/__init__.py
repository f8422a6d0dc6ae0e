"""One class for each kind of change: when it is worth a trial, how it is made, and what to paste."""
