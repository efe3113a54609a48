"""Routers, one a file: which replica gets a request."""
