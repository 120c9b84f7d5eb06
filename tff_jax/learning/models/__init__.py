"""`Model`, its losses, an adapter for each framework, and the built-in models."""
