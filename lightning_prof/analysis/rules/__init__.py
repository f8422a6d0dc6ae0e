"""The rules of diagnosis: each is a function from a `Job` to findings."""
