"""The kinds of mixer, which is the part of a layer that looks at the context.

To add one, subclass `Mixer` in a file of this folder, and list it in `registry.py`.
"""
