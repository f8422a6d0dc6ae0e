"""Reports, each made from a stored run. Nothing here imports torch."""
