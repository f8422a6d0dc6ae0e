"""Find what in a job would behave differently with DataLoader workers or another batch size.

This tells whether a piece of advice would change the job's results.
"""
