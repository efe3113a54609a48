from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed import InputError

S = 10**9
DAY = 86_400 * S


def table(times, name="time"):
    return f"{name};isl;osl\n" + "".join(f"{time};5;3\n" for time in times)


@pytest.mark.parametrize(
    ("name", "times", "flags", "gap_ns"),
    [
        ("arrival_s", [1, 4], {}, 3 * S),
        ("TIME_MS", [1, 4], {}, 3_000_000),
        ("Time (µs)", [1, 4], {}, 3000),
        ("timestampNs", [1, 4], {}, 3),
        ("time in minutes", [1, 4], {}, 180 * S),
        ("time", ["500ms", "1,5 s"], {}, S),
        ("time", [-1, 4], {"trace_time_unit": "us"}, 5000),
        ("time", ["1700000000.000000001", "1700000000.5"], {}, S // 2 - 1),
        ("time", [1_700_000_000_000, 1_700_000_000_250], {}, S // 4),
        ("time", [1_700_000_000 * S, 1_700_000_000 * S + 1], {}, 1),
        ("time_s", ["1,250", "2,500"], {}, 1_250_000_000),
        ("time_s", ["0.000", "2.500"], {}, 2_500_000_000),
        ("time_s", ["1.000", "1.002,5"], {}, 2_500_000_000),
        ("time", ["9:59:59,5", "10:00"], {}, S // 2),
        ("time", ["03/04/2025 10:00", "04/04/2025 10:00"], {"trace_date_order": "dmy"}, DAY),
        ("time", ["03/04/2025 10:00", "04/04/2025 10:00"], {"trace_date_order": "mdy"}, 31 * DAY),
        ("time", ["12/04/2025 10:00", "13/04/2025 10:00"], {}, DAY),
        ("time", ["4/12/25 11:59 PM", "4/13/25 12:00 AM"], {}, 60 * S),
        ("time", ["2025-04-12 23:59:59", "2025-04-13"], {}, S),
        ("time", ["Oct 26, 2025 02:59 +0200", "Oct 26, 2025 02:00 +0100"], {}, 60 * S),
        ("time", ["2025-04-12 10:00:00 PDT", "2025-04-12 10:00:01 PDT"], {}, S),
    ],
)
def test_times_whose_meaning_is_certain(read, name, times, flags, gap_ns):
    assert read(table(times, name), **flags).workload.arrival_ns.tolist() == [0, gap_ns]


@pytest.mark.parametrize(
    ("name", "times", "message"),
    [
        ("time", [0, 3000], "runs from 0 to 3000.*--trace-time-unit"),
        ("arrivals", [0, 3000], "--trace-time-unit"),
        ("timestamps", [20231116, 20231117], "--trace-time-unit"),
        ("time", [1_700_000_000, 1_700_000_000_000], "--trace-time-unit"),
        ("time", ["1,70016E+09", "1,70016E+09"], "line 2.*rounded"),
        ("time_s", ["0", "1.500"], "line 3: time_s is '1.500'.*as 1500 or 1.5000"),
        ("time_s", ["0,5", "1.5"], "line 3.*same decimal mark"),
        ("time_s", [0, 4_000_000_000], "over a century"),
        ("time_s", [0, "", 2], "line 3: time_s is missing"),
        ("time", ["01/02/2024 10:00", "02/02/2024 10:00"], "line 2.*--trace-date-order dmy or mdy"),
        ("time", ["13/02/2024 10:00", "02/14/2024 10:00"], "line 3.*no such date in the order dmy"),
        ("time", ["23-11-16 10:00", "23-11-17 10:00"], "line 3.*year could be"),
        ("time", ["2023-02-30 10:00:00"], "line 2.*no such date"),
        ("time", ["2023-02-03 25:00:00"], "line 2.*no such time"),
        ("time", ["2023-02-03", "2023-02-04"], "no time of day"),
        ("time", ["15:46.7", "15:51.0"], "dropped its date and hour"),
        ("time", ["23:59:59", "00:00:01"], "line 3.*next day"),
        ("time", ["2023-02-03 10:00:00", "2023-02-03 10:00:01+02:00"], "line 3.*time zone"),
        ("time", ["Nov 2023 10:00"], "line 2.*Write it as"),
        ("time", ["Mon 11/2023 10:00"], "line 2.*no such date"),
        ("time", ["45/11/16 10:00"], "line 2.*no such date"),
        ("time", ["noon"], "line 2: time is 'noon'"),
    ],
)
def test_ambiguous_times_are_refused_with_a_hint(read, name, times, message):
    with pytest.raises(InputError, match=message):
        read(table(times, name))


SPELLINGS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M:%S",
    "%Y%m%dT%H%M%S",
    "%d.%m.%Y %H:%M:%S,000",
    "%m/%d/%Y %I:%M:%S %p",
    "%d-%b-%Y %H:%M:%S",
    "%A, %B %d, %Y at %I:%M:%S%p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S UTC %Y",
    "%d/%b/%Y:%H:%M:%S -0700",
    "%Y年%m月%d日 %H:%M:%S",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(moments=st.lists(st.datetimes(datetime(2000, 1, 1), datetime(2040, 1, 1)), max_size=4))
def test_every_spelling_of_a_date_gives_the_same_times(read, spelling, moments):
    moments = [moment.replace(microsecond=0) for moment in (*moments, datetime(2020, 5, 25))]
    expected = sorted(int((moment - min(moments)).total_seconds()) * S for moment in moments)
    assert read(table(moment.strftime(spelling) for moment in moments)).workload.arrival_ns.tolist() == expected


def test_a_date_and_a_time_of_day_in_two_columns(read):
    text = "Date,Time,isl,osl\n2024-01-01,23:59:59,5,3\n2024-01-02,00:00:01,5,3\n"
    assert read(text).workload.arrival_ns.tolist() == [0, 2 * S]


def test_mooncakes_unit_holds_only_for_a_file_that_is_plainly_mooncakes(read):
    lines = '{{"timestamp": {}, "input_length": 5, "output_length": 3}}\n' * 2
    assert read(lines.format(0, 3000)).workload.arrival_ns.tolist() == [0, 3 * S]
    overridden = read(lines.format(0, 3000), trace_time_unit="s")
    assert overridden.workload.arrival_ns.tolist() == [0, 3000 * S]
    assert "not in its usual ms" in overridden.warnings[0]
    for text in (lines.format(1_700_000_000, 1_700_000_003), "timestamp,input_length,output_length\n0,5,3\n3,5,3\n"):
        with pytest.raises(InputError, match="--trace-time-unit"):
            read(text)
