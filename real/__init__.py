"""The real engine: the shared scheduler driving a model on a CPU or GPU."""
