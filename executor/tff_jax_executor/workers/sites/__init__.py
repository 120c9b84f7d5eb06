"""Real sites as workers. Each is one client, with data that the server never has."""
