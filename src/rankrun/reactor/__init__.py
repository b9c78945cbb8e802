"""The event loop and the framed link that both ends use. Travels with the agent."""
