"""The lifecycle of one stage: its threads, saving, reading the other ranks, and shutdown."""
