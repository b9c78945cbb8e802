"""Where output and events go: the console and the run directory."""
