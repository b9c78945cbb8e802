"""Arguments and configuration to a JobSpec, and a module per command."""
