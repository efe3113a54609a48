"""Parses server-sent events, as the HTML standard defines them, from bytes that may be split anywhere."""

import codecs

_MAX_EVENT_BYTES = 16 << 20


class EventParser:
    """Parses one stream, and keeps the unfinished line and event between calls."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._past_first_line = False
        self._ended_in_cr = False
        # The event so far.
        self._type = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, received: bytes) -> list[tuple[bytes, bytes]]:
        """Returns the type and data of each event that these bytes complete. Raises `ValueError` for an endless one."""
        if not received:
            return []
        starts_inside_crlf = self._ended_in_cr and received.startswith(b"\n")
        self._ended_in_cr = received.endswith(b"\r")
        if starts_inside_crlf:
            received = received[1:]
        text = self._partial_line + received
        # Bytes are split at CR, LF and CRLF alone, whereas text would also be at U+2028 and others.
        lines = text.splitlines()
        if text and not text.endswith((b"\n", b"\r")):
            self._partial_line = lines.pop()
        else:
            self._partial_line = b""
        if lines and not self._past_first_line:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._past_first_line = True
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._type or b"message", b"\n".join(self._data)))
                self._type = b""
                self._data = []
                self._size = 0
                continue
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name == b"event":
                self._type = value
            elif name in (b"data", b"error"):
                # Some releases of llama.cpp report a failure in a field of their own.
                if name == b"error":
                    self._type = name
                self._data.append(value)
                self._size += len(line)
        if self._size + len(self._partial_line) > _MAX_EVENT_BYTES:
            raise ValueError(f"an event is longer than {_MAX_EVENT_BYTES >> 20} MiB")
        return events
