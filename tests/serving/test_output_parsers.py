"""Reasoning and tool calls are found in an answer however its text is cut up."""

import random

import pytest

from testbed.serving.answers import adapter_salt
from testbed.serving.reasoning import ReasoningParser, Thinking
from testbed.serving.tool_calls import ToolCallParser
from testbed.serving.tools import STYLES, Toolbox, with_tools_as_text

TRICKY = r'{"a": "}\" </tool_call>\\", "b": {"c": [{}]}}'
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"parameters": {"x": 1}, "name": "g"}'
BOTH = [("f", TRICKY), ("g", '{"x": 1}')]


def cuts(text):
    """Whole, letter by letter, in two at every place, and at random. The flag marks the last piece."""
    chance, inner = random.Random(0), range(len(text) + 1)
    for places in ([], inner, *([at] for at in inner), *(sorted(chance.choices(inner, k=6)) for _ in range(30))):
        ends = [*places, len(text)]
        yield [
            (text[start:end], n == len(places)) for n, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        ]


def found(pieces, style, parallel=True):
    splitter, content, calls = ToolCallParser(Toolbox({"f": {}, "g": {}}, STYLES[style], "auto", parallel)), "", []
    for piece in pieces:
        text, deltas = splitter.feed(*piece)
        content += text
        for delta in deltas:
            calls += [[delta["function"]["name"], ""]] if "id" in delta else []
            calls[delta["index"]][1] += delta["function"]["arguments"]
    return content, list(map(tuple, calls))


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        ("hermes", f"So:\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "So:", BOTH),
        ("hermes", f"<tool_call>{F}</tool_call> Done <b> ", "Done <b> ", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "g"}', "", [("g", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
        ("hermes", "a <tool_cal \n<tool", None, []),
        ("hermes", "a <tool_call> no </tool_call> <tool_call> ", None, []),
        ("hermes", 'a\n<tool_call>{"name": "other", "arguments": {}}\n</tool_call>', None, []),
        ("hermes", '<tool_call>{name: f} <tool_call>{"name": "f', None, []),
        ("llama3_json", f"<|python_tag|>{F}; {G}", "", BOTH),
        ("llama3_json", f" {F}\n{G};", "", BOTH),
        ("llama3_json", f"Write {F}", None, []),
        ("llama3_json", f' {{"name": "Ann"}} {F}', None, []),
        ("llama3_json", " <|py", None, []),
    ],
)
def test_calls(style, text, content, calls):
    for pieces in cuts(text):
        assert found(pieces, style) == (text if content is None else content, calls)


def test_arguments_are_passed_on_before_the_call_ends_and_a_second_call_can_be_dropped():
    assert found([('<tool_call>{"name": "f", "arguments": {"a"', False)], "hermes") == ("", [("f", '{"a"')])
    assert found([(f"{F}; {G}", True)], "llama3_json", parallel=False) == ("", BOTH[:1])


@pytest.mark.parametrize(
    ("thinking", "text", "parts"),
    [
        (Thinking.MAYBE, "\n<think>\na < b </thi\n</think>\n\nYes </think>\n", ("a < b </thi\n", "Yes </think>\n")),
        (Thinking.MAYBE, "\n<thin <think>", ("", "\n<thin <think>")),
        (Thinking.MAYBE, "<thi", ("", "<thi")),
        (Thinking.MAYBE, "<think>cut </", ("cut </", "")),
        (Thinking.ALREADY, "hm</think> a", ("hm", " a")),
        (Thinking.ALREADY, "<think>hm</think>a", ("hm", "a")),
    ],
)
def test_reasoning(thinking, text, parts):
    for pieces in cuts(text):
        splitter = ReasoningParser(thinking)
        assert tuple(map("".join, zip(*(splitter.feed(*piece) for piece in pieces), strict=True))) == parts


def test_the_prompt_says_where_the_reasoning_stands():
    prompts = ("assistant\n", "assistant\n<think>\n", "<think>\n\n</think>\n\n")
    assert [Thinking.after(prompt, "qwen3") for prompt in prompts] == [Thinking.MAYBE, Thinking.ALREADY, Thinking.NOT]
    assert [Thinking.after(prompts[0], parser) for parser in ("deepseek_r1", None)] == [Thinking.ALREADY, Thinking.NOT]


@pytest.mark.parametrize("style", STYLES)
def test_a_template_without_tools_gets_calls_as_the_model_is_to_write_them(style):
    call = {"function": {"name": "g", "arguments": {"x": 1}}}
    history = [{"role": "assistant", "content": "", "tool_calls": [call] * 2}, {"role": "tool", "content": "42"}]
    offer, called, result = with_tools_as_text(
        history, [{"function": {"name": "g", "description": "Gets."}}], STYLES[style]
    )
    assert (offer["role"], "Gets." in offer["content"]) == ("system", True)
    assert found([(called["content"], True)], style) == ("", BOTH[1:] * 2)
    assert (result["role"], "42" in result["content"]) == ("user", True)


def test_no_salt_gives_an_adapters_keys():
    pairs = [("", None), ("", ""), ("a", None), ("", "a"), ("a", "b"), ("ab", None), ("", adapter_salt("a"))]
    assert len({adapter_salt(*pair) for pair in pairs}) == len(pairs)
