"""What the frameworks share, under the names that Horovod has for it."""
