"""Admission control: which requests a fleet turns away before they reach a scheduler."""
