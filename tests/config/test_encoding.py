import pytest

from testbed.config.encoding import NotTextError, decode_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_tiny_file_with_one_accented_name(encoding):
    for name in ("Café", "Zoë", "Müller", "Åsa", "Œuvre", "€5", "plain"):
        for text in (f"isl,osl,tenant\n1,1,{name}", f"tenant: {name}\n"):
            assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_at_the_end_of_a_long_file(encoding):
    text = "1,1,a\n" * 100_000 + "1,1,Café\n"
    assert decode_text(text.encode(encoding)) == text


def test_an_empty_file_is_text_and_binary_data_is_not():
    assert decode_text(b"") == ""
    with pytest.raises(NotTextError):
        decode_text(bytes(range(256)))
