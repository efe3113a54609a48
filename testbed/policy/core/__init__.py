"""The scheduler that both back ends run, and what it hands to them."""
