"""Turning a job's options into what Slurm or Kubernetes takes, and handing that over."""
