"""The simulator: the shared scheduler, with a cost model in place of the GPU."""
