"""The link between a frontend and its broker, and the loss of either."""
