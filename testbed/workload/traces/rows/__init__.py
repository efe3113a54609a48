"""Interprets the rows of a table: which column is which, and what each row asks for."""
