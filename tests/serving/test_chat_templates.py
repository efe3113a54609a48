"""No message is lost in a chat template."""

import pytest

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.serving.chat_templates import chat_text
from testbed.serving.server.api.chats import Chat, ChatReader
from testbed.serving.tokenizer import stand_in_tokenizer

SYSTEM_AND_USER = "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }}:{{ m.content }};{% endfor %}"
FIRST_SYSTEM = "{% for m in messages %}{% if loop.first or m.role != 'system' %}{{ m.content }};{% endif %}{% endfor %}"


def with_template(template):
    tokenizer = stand_in_tokenizer(256)
    tokenizer.chat_template = template
    return tokenizer


def rendered(template, **contents):
    messages = [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]
    return chat_text(messages, with_template(template), True)


def test_a_developer_message_becomes_the_system_message_unless_the_template_names_it():
    assert rendered(SYSTEM_AND_USER, developer="d", user="u") == "system:d;user:u;"
    assert rendered(SYSTEM_AND_USER, system="s", user="u", developer="d") == "system:s\n\nd;user:u;"
    assert rendered(SYSTEM_AND_USER.replace("system", "developer"), developer="d", user="u") == "developer:d;user:u;"


def test_a_later_system_message_moves_only_if_the_template_would_drop_it():
    assert rendered(SYSTEM_AND_USER, system="s", user="u", system_="t") == "system:s;user:u;system:t;"
    assert rendered(FIRST_SYSTEM, system="s", user="u", system_="t") == "s\n\nt;u;"


def test_a_template_that_names_developer_and_reads_only_the_first_gets_them_all():
    template = FIRST_SYSTEM.replace("!= 'system'", "not in ('system', 'developer')")
    assert rendered(template, system="s", developer="d", user="u") == "s\n\nd;u;"


def test_content_is_given_in_the_form_that_the_template_reads():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert rendered(SYSTEM_AND_USER, user=parts) == "user:a\nb;"
    assert rendered("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", user="u") == "u"


@pytest.mark.parametrize("role", ["tool", "function", "User"])
def test_a_message_that_would_be_dropped_is_refused(role):
    with pytest.raises(InputError, match=f"drop a message with the role '{role}'"):
        rendered(SYSTEM_AND_USER, user="u", **{role: "u"})


def test_tool_calls_reach_a_template_that_reads_only_the_tools():
    reader = ChatReader(with_template("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"), Settings())
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]}
    assert '"name": "weather"' in reader.text(Chat([call]))
