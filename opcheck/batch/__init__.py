"""Many models or samples, each job in a process."""
