"""Back ends of standard attention: each lays out a layer's KV cache and runs attention over it.

To add one, subclass `base.AttentionBackend` in a file of this folder and list it in `registry.py`. For another
library's kernels on the paged cache, subclass `library.AttentionLibrary` instead: `selection.py` then tries it.
"""
