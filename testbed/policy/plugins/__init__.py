"""Finds, builds and checks policies, built-in or a user's."""
