"""Reads the values in a column: numbers, times, dates and text."""
