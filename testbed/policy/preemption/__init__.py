"""Preemption policies, one a file: who gives up its blocks when a running request needs one and none is free."""
