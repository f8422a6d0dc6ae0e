"""From a stored run to the account, statistics, findings and comparisons. Nothing here imports torch."""
