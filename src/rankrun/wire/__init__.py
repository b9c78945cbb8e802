"""Messages, facts and framing, with no I/O. Travels with the agent: standard library, Python 3.9."""
