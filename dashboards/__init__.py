"""The Dash app, and the figures that it draws."""
