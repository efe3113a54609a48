"""Turns a file's bytes into text. Every reader of a user's file does so here."""

import codecs

# With every encoding allowed, a short file with one accented name would fit dozens of them.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet takes a short file with an escape sequence in one name for binary data. Only a NUL shows that here.
_CONTROLS_AS_TABS = bytes.maketrans(bytes(range(1, 32)), b"\t" * 31)


class NotTextError(ValueError):
    """The bytes are binary data."""


def decode_text(data: bytes) -> str:
    """Returns the text in `data`, without a byte-order mark. Raises `NotTextError`."""
    # Imported here, since a simulation that reads no file should not wait for it.
    import chardet

    data = data.removeprefix(codecs.BOM_UTF8)
    # It looks at every byte, since the only accent may be in the last line.
    encoding = chardet.detect(data.translate(_CONTROLS_AS_TABS), include_encodings=_ENCODINGS, max_bytes=len(data) + 1)[
        "encoding"
    ]
    if encoding is None:
        raise NotTextError
    return data.decode(encoding, errors="replace")
