"""Tells a model's reasoning, between `<think>` and `</think>`, from its answer."""

from enum import Enum, auto

from testbed.serving.structured import GrammarFormat, regex_of, sequence_of, tagged

THINK = "<think>"
END_THINK = "</think>"


class Thinking(Enum):
    """Whether an answer begins with reasoning."""

    NOT = auto()
    # It reasons if it begins with the tag.
    MAYBE = auto()
    # It begins inside the reasoning.
    ALREADY = auto()

    @classmethod
    def after(cls, prompt: str, parser: str | None) -> "Thinking":
        """Returns how the answer to a prompt begins, under a `--reasoning-parser`.

        A chat template may open the reasoning itself, or close it to have none. DeepSeek's models always reason.
        """
        if parser is None:
            return cls.NOT
        prompt = prompt.rstrip()
        if prompt.endswith(END_THINK):
            return cls.NOT
        if parser == "deepseek_r1" or prompt.endswith(THINK):
            return cls.ALREADY
        return cls.MAYBE

    def before(self, answer: GrammarFormat) -> GrammarFormat:
        """Returns the grammar of free reasoning that is followed by `answer`."""
        if self is Thinking.NOT:
            return answer
        if self is Thinking.ALREADY:
            return sequence_of(_reasoning_format(opening_tag=""), answer)
        return sequence_of({"type": "optional", "content": _reasoning_format(THINK)}, answer)


def _reasoning_format(opening_tag: str) -> GrammarFormat:
    return sequence_of(tagged(opening_tag, {"type": "any_text"}, END_THINK), regex_of(r"\n{0,2}"))


class ReasoningParser:
    """Splits one streamed answer into reasoning and content. How the text is cut up makes no difference.

    The tags and the line breaks after them belong to neither part.
    """

    def __init__(self, thinking: Thinking) -> None:
        self._at_start = thinking is not Thinking.NOT
        self._in_reasoning = thinking is Thinking.ALREADY
        self._after_tag = False
        # Text that may be the start of a tag.
        self._pending = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what to be content."""
        text = self._pending + text
        self._pending = ""
        if self._at_start:
            start = text.lstrip()
            if start.startswith(THINK):
                text = start.removeprefix(THINK)
                self._in_reasoning = self._after_tag = True
            elif THINK.startswith(start) and not final:
                self._pending = text
                return "", ""
            self._at_start = False
        reasoning = ""
        if self._in_reasoning:
            reasoning, end_tag, text = self._strip_breaks_after_tag(text).partition(END_THINK)
            if end_tag:
                self._in_reasoning = False
                self._after_tag = True
            elif not final:
                reasoning, self._pending = split_before(reasoning, END_THINK)
        return reasoning, self._strip_breaks_after_tag(text)

    def _strip_breaks_after_tag(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


def split_before(text: str, tag: str) -> tuple[str, str]:
    """Splits off the end of a text that may yet turn out to be the start of a tag."""
    for start in range(max(0, len(text) - len(tag) + 1), len(text)):
        if tag.startswith(text[start:]):
            return text[:start], text[start:]
    return text, ""
