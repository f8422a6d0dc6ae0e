"""The run folder: its format, its writer and its reader. Nothing here imports torch."""
