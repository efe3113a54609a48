"""Tells a model's reasoning, between `<think>` and `</think>`, from its answer."""

from enum import Enum, auto

from testbed.serving.structured import GrammarFormat, regex_of, sequence_of, tagged

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """Where an answer stands when it begins."""

    NOT = auto()
    # It reasons if it begins with the tag.
    MAYBE = auto()
    ALREADY = auto()

    @classmethod
    def after(cls, prompt: str, parser: str | None) -> "Thinking":
        """A chat template may open the reasoning itself, or close it to have none. DeepSeek's models always reason."""
        if parser is None or (prompt := prompt.rstrip()).endswith(END_THINK):
            return cls.NOT
        return cls.ALREADY if parser == "deepseek_r1" or prompt.endswith(THINK) else cls.MAYBE

    def before(self, answer: GrammarFormat) -> GrammarFormat:
        """The grammar of the reasoning, which is free, and then of the answer."""
        if self is Thinking.NOT:
            return answer
        reasoning = tagged(THINK if self is Thinking.MAYBE else "", {"type": "any_text"}, END_THINK)
        reasoning = sequence_of(reasoning, regex_of(r"\n{0,2}"))
        return sequence_of({"type": "optional", "content": reasoning} if self is Thinking.MAYBE else reasoning, answer)


class ReasoningParser:
    """The tags and the line breaks after them belong to neither part. How the text is cut up makes no difference."""

    def __init__(self, thinking: Thinking) -> None:
        self._at_start, self._inside = thinking is not Thinking.NOT, thinking is Thinking.ALREADY
        self._after_tag = False
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what to be the answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._at_start:
            if (start := text.lstrip()).startswith(THINK):
                text, self._inside, self._after_tag = start.removeprefix(THINK), True, True
            elif THINK.startswith(start) and not final:
                self._held = text
                return "", ""
            self._at_start = False
        if self._inside:
            reasoning, tag, text = self._less_line_breaks(text).partition(END_THINK)
            if tag:
                self._inside, self._after_tag = False, True
            elif not final:
                reasoning, self._held = split_before(reasoning, END_THINK)
        return reasoning, self._less_line_breaks(text)

    def _less_line_breaks(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


def split_before(text: str, tag: str) -> tuple[str, str]:
    """The second part is the end of the text that may yet turn out to be the start of the tag."""
    starts = range(max(0, len(text) - len(tag) + 1), len(text))
    at = next((start for start in starts if tag.startswith(text[start:])), len(text))
    return text[:at], text[at:]
