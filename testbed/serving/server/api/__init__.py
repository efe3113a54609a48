"""The HTTP side of the server: routes, requests and responses."""
