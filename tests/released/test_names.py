"""A program written against a release keeps working."""

from tests.released.names import current, recorded


def beyond(these, those):
    return {
        owner: names - those.get(owner, set())
        for owner, names in these.items()
        if owner not in those or names - those[owner]
    }


def test_no_public_name_disappears_and_new_ones_are_recorded(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    now, promised = current(), recorded()
    assert not beyond(promised, now), "These were released. Keep them working."
    assert not beyond(now, promised), "Record these with `python -m tests.released.names`."
