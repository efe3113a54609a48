"""`make gpu-check`: the checks and measurements that need a GPU."""
