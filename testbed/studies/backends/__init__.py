"""The ways to serve a workload: the simulator, the real engine, or a server."""
