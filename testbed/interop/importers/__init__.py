"""Reads measurements that other tools made."""
