"""The device time of each kind of layer."""
