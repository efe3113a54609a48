"""Server-sent events, as the HTML standard defines them, from bytes that may be split anywhere."""

import codecs

_MAX_EVENT_BYTES = 16 << 20


class EventParser:
    def __init__(self) -> None:
        self._rest = b""
        self._begun = self._after_return = False
        self._kind = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, received: bytes) -> list[tuple[bytes, bytes]]:
        """The type and the data of each event that these bytes complete. Raises `ValueError` for an endless one."""
        if not received:
            return []
        text = self._rest + (received.removeprefix(b"\n") if self._after_return else received)
        self._after_return = received.endswith(b"\r")
        # Bytes are split at CR, LF and CRLF alone, whereas text would also be at U+2028 and others.
        lines = text.splitlines()
        self._rest = lines.pop() if text and not text.endswith((b"\n", b"\r")) else b""
        if lines and not self._begun:
            lines[0], self._begun = lines[0].removeprefix(codecs.BOM_UTF8), True
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._kind or b"message", b"\n".join(self._data)))
                self._kind, self._data, self._size = b"", [], 0
                continue
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name == b"event":
                self._kind = value
            # Some releases of llama.cpp report a failure in a field of their own.
            elif name in (b"data", b"error"):
                self._kind = self._kind if name == b"data" else name
                self._data.append(value)
                self._size += len(line)
        if self._size + len(self._rest) > _MAX_EVENT_BYTES:
            raise ValueError(f"an event is longer than {_MAX_EVENT_BYTES >> 20} MiB")
        return events
