"""Writes the commands that start a deployment on another engine."""
