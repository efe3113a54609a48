"""A gateway's approximate tree: the prompts that it has sent to one replica, whatever that has since evicted."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from testbed.policy.request import Request


class Span(NamedTuple):
    """Consecutive blocks of a prompt that have one key. Its bounds are in tokens."""

    key: Hashable
    start: int
    end: int


class Match(NamedTuple):
    """The longest prefix of a prompt that a replica has been sent."""

    tokens: int
    # The number of the routed request that first brought its last tokens there.
    first_sent: int


def prompt_spans(request: Request, block_size: int) -> list[Span]:
    """Returns the spans of a prompt's whole blocks, in order."""
    spans = []
    num_blocks = request.prompt_tokens // block_size
    block = 0
    while block < num_blocks:
        key, end = request.keys.span(block, block_size)
        end = min(end, num_blocks)
        spans.append(Span(key, block * block_size, end * block_size))
        block = end
    return spans


class PromptHistory:
    """Counts a shared prefix once. It grows without bound until `shrink` is called."""

    def __init__(self) -> None:
        # By key, the span and its `first_sent`. The least recently sent is first.
        self.spans: OrderedDict[Hashable, tuple[Span, int]] = OrderedDict()
        self._tokens = 0

    def match(self, spans: Sequence[Span]) -> Match:
        tokens = 0
        first_sent = 0
        for span in spans:
            if span.key not in self.spans:
                break
            known, first_sent = self.spans[span.key]
            tokens = min(span.end, known.end)
            if tokens < span.end:
                break
        return Match(tokens, first_sent)

    def add(self, spans: Sequence[Span], number: int) -> None:
        """Adds the prompt of the `number`th routed request."""
        # Backwards, so that a prefix is forgotten after all that continues it.
        for span in reversed(spans):
            known = self.spans.get(span.key)
            if known is None or known[0].end < span.end:
                self._tokens += span.end - span.start
                if known:
                    self._tokens -= known[0].end - known[0].start
                self.spans[span.key] = span, number
            self.spans.move_to_end(span.key)

    def shrink(self, max_tokens: float) -> None:
        """Forgets the least recently sent spans until `max_tokens` are left."""
        while self._tokens > max_tokens:
            _, (span, _) = self.spans.popitem(last=False)
            self._tokens -= span.end - span.start
