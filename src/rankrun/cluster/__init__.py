"""Which nodes a job has, and how an agent comes to run on each."""
