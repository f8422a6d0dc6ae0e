"""What a job depends on that workers, or another size of batch, would change. The effect of advice follows from it."""
