"""The settings, a group a file. `Settings` joins them."""
