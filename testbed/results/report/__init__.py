"""A run's figures as text and tables, for the terminal and the dashboard."""
