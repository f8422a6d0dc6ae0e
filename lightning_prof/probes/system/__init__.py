"""The machine and the process: CPU time, host memory and garbage collection."""
