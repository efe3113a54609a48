"""Turns a file's bytes into text. Every reader of a user's file does so here."""

import codecs

# With every encoding allowed, a short file with one accented name would fit dozens of them.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Text that was copied from a terminal has these, for which chardet would take a short file for binary data.
_TERMINAL_CONTROLS_AS_TABS = bytes.maketrans(b"\a\b\x1a\x1b", b"\t" * 4)


class NotTextError(ValueError):
    """The bytes are binary data."""


def decode_text(data: bytes) -> str:
    """Returns the text in `data`, without a byte-order mark. Raises `NotTextError`."""
    # Imported here, since a simulation that reads no file should not wait for it.
    import chardet

    data = data.removeprefix(codecs.BOM_UTF8)
    masked = data.translate(_TERMINAL_CONTROLS_AS_TABS)
    # It looks at every byte, since the only accent may be in the last line.
    encoding = chardet.detect(masked, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise NotTextError
    return data.decode(encoding, errors="replace")
