"""Claims about serving policies, put to the test."""
