import gzip
import hashlib
import json
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testbed import InputError
from testbed.config.encoding import decode_text

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST, SECOND = "2023-11-16 18:15:46.6805900,374,44\n", "2023-11-16 18:15:50.9951690,1396,109\n"
CLEAN = HEADER + FIRST + SECOND
ROWS = [(0, 374, 44), (4_314_579_000, 1396, 109)]
MOONCAKE = '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}\n'
RECORDS = [
    {"arrival_s": 1.5, "input_tokens": 374, "output_tokens": 44},
    {"arrival_s": 5.814579, "input_tokens": 1396, "output_tokens": 109},
]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}


def rows_of(trace):
    workload = trace.workload
    columns = (workload.arrival_ns, workload.input_tokens, workload.output_tokens)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


SAVED = {
    "clean": CLEAN.encode(),
    "mark and CRLF": CLEAN.encode("utf-8-sig").replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").replace("1396", "1.396").encode(),
    "title": ("Caf\xe9 export, input, output\n\n" + HEADER.lower() + FIRST + ",,\n\n" + SECOND).encode("latin-1"),
    "title in brackets": ("[export]\nsep=,\n" + CLEAN).encode(),
    "out of order": (HEADER + SECOND + FIRST).encode(),
    "zones": CLEAN.replace("0,3", "0+00:00,3").replace("18:15:50.9951690", "19:15:50.9951690+01:00").encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "thousands": CLEAN.replace("1396", '"1,396"').encode(),
    "spaced thousands": CLEAN.replace("1396", "1\u202f396").encode(),
    "floats": CLEAN.replace("374", "374.0").replace("1396", "1.396e3").encode(),
    "padded": CLEAN.replace(",", " , ").replace("\n", ",\n").encode(),
    "two files joined": (HEADER + FIRST).encode("utf-8-sig") + (HEADER + SECOND).encode("utf-8-sig"),
    "comments": (HEADER + "# morning, early\n" + FIRST + "#later\n" + SECOND).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_azure_trace_as_people_save_it(read, name):
    trace = read(SAVED[name])
    assert (rows_of(trace), trace.format, trace.timed, trace.warnings) == (ROWS, "Azure", True, ())
    assert trace.workload.sha256 == hashlib.sha256(SAVED[name]).hexdigest()


SYNTAXES = {
    "CSV": "arrival_s,input_tokens,output_tokens\n1.5,374,44\n5.814579,1396,109\n",
    "decimal commas": "Time (s);Prompt tokens;Completion tokens\n1,5;374;44\n5,814579;1 396;109\n",
    "Vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n1.5,374,44\n5.814579,1396,109\n",
    "lengths under names of text": "timeMs|prompt|output\n1500|374|44\n5814.579|1396|109\n",
    "JSON Lines": lines(RECORDS),
    "mixed case": lines([RECORDS[0], {name.upper(): str(value) for name, value in reversed(RECORDS[1].items())}]),
    "fenced": "```json\n" + lines(RECORDS) + "```\n",
    "titled JSON": "Requests of Monday\n\n" + lines(RECORDS),
    "full-width digits": "t_s,isl,osl,note\n1.5,\uff13\uff17\uff14,44,a\0b\n5.814579,1396,109,\n",
    "array": json.dumps(RECORDS, indent=2),
    "wrapped": json.dumps({"version": 1, "requests": RECORDS}),
    "columns": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "nested": lines(
        {"created": 1_700_000_000 + time, "usage": {"prompt_tokens": inputs, "completion_tokens": outputs}}
        for time, inputs, outputs in [(0, 374, 44), (4.314579, 1396, 109)]
    ),
    "Parquet": parquet(COLUMNS, row_group_size=1),
    "gzipped Parquet": gzip.compress(parquet(COLUMNS)),
    "Parquet with dates and a struct": parquet(
        {
            "ts": [datetime(2024, 1, 2), datetime(2024, 1, 2) + timedelta(microseconds=4_314_579)],
            "usage": [{"isl": 374, "osl": "44"}, {"isl": 1396, "osl": "109"}],
        }
    ),
}


@pytest.mark.parametrize("name", SYNTAXES)
def test_every_syntax_gives_the_same_requests(read, name):
    trace = read(SYNTAXES[name])
    assert (rows_of(trace), trace.warnings) == (ROWS, ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "2023-11-16 18:15:51,many,3\n", "line 4: ContextTokens is 'many'"),
        (CLEAN + "2023-11-16 18:15:51,5,-3\n", "line 4: GeneratedTokens is '-3'"),
        (CLEAN + "2023-11-16 18:15:51,5,2.5\n", "line 4: GeneratedTokens is '2.5'"),
        (CLEAN + "2023-11-16 18:15:51,5,\n", "line 4: GeneratedTokens is missing"),
        (CLEAN + "\n2023-11-16 18:15:51,1.000,3\n", "line 5: ContextTokens is '1.000'.*thousands or decimals"),
        (CLEAN + "2023-11-16 18:15:51,1,234,3\n", "line 4: it has 4 fields"),
        (CLEAN + "2023-11-16 18:15:51,1\n", "line 4: it has 2 fields"),
        (HEADER + FIRST + "oops\n" + SECOND, "line 3: 'oops' stands among the requests"),
        ('isl,osl,note\n1,2,"open\n3,4,x\n', "line 2: a quote opens here"),
        ('note,isl,osl\n"two\nlines",1,2\nx,y,2\n', "line 4: isl is 'y'"),
        ("isl,osl,hash_ids\n70,1,0\n", "several block sizes fit.*--trace-block-size"),
        ("isl,osl,hash_ids\n64,1,0 1 2 3\n640,1,0 1\n", "no block size fits.*--trace-block-size"),
        ("isl,osl,priority\n1,2,high\n", "line 2: priority is 'high'.*priority=none"),
        (HEADER, "no requests"),
        (" \n", "empty"),
        ("[]", "no requests"),
        ("isl,osl\n5,0\n", "no requests with both"),
        ("Title\na,b\n1,2\n", "columns are: a, b.*--trace-columns 'input=NAME output=NAME'"),
        ("0,5,3\n1,5,3\n", "no header"),
        ("isl,osl,isl\n1,2,3\n", "isl and isl could both be the input. Rename one"),
        ("isl,osl,prompt_len\n1,2,3\n", "isl and prompt_len could both be the input.*--trace-columns 'input=isl'"),
        (MOONCAKE + '{"timestamp": 5,\n' + MOONCAKE, "line 2: not valid JSON"),
        (MOONCAKE + '{"timestamp": 5, "input_length": 9}\n', "line 2: output_length is missing"),
        (MOONCAKE + "[1, 2]\n", "line 2: .*Each request is one object"),
        (MOONCAKE.replace(": 0,", ": NaN,"), "line 1: timestamp"),
        (MOONCAKE.replace(": 5,", ": true,"), "line 1: output_length is True"),
        (MOONCAKE.replace("[1, 2]", "[1, 2, 3]"), "line 1: it has 3 hash_ids"),
        ("[" + MOONCAKE, "never closed"),
        (json.dumps([*RECORDS, {"arrival_s": 9}]), "line 1, record 3: input_tokens is missing"),
        (parquet({"isl": [1, None], "osl": [1, 1]}), "row 2: isl is missing"),
        (parquet(COLUMNS)[:-9], "damaged or cut short"),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "Parquet",
)
def test_an_error_is_named_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_footer_is_left_out_with_a_warning(read):
    trace = read("name,isl,osl\na,1,2\nb,3,4\nTotal,4,6\nExported by hand\n")
    assert rows_of(trace) == [(0, 1, 2), (0, 3, 4)]
    assert ["from line 4" in warning for warning in trace.warnings] == [True]


def test_a_sum_is_told_from_a_tenant_called_total(read):
    assert len(read("tenant,isl,osl\na,1,2\nb,3,4\nTotal,4,6\n").workload) == 2
    assert len(read("tenant,isl,osl\nTotal,1,2\nb,3,4\nTotal,5,6\n").workload) == 3


def test_the_flag_maps_columns_and_overrides_names(read):
    text = "Log\nwhen,n_in,N Out,input_tokens,priority\n2,7,3,99,high\n1,8,4,99,low\n"
    trace = read(text, trace_columns="time=when input=n_in output=n_out priority=none", trace_time_unit="ms")
    assert (rows_of(trace), trace.workload.priority) == ([(0, 8, 4), (1_000_000, 7, 3)], None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"trace_columns": "inptu=x"}, "not a role. Did you mean input"),
        ({"trace_columns": "input=ContextToken"}, "no such column. Did you mean ContextTokens"),
        ({"trace_columns": "input=ContextTokens output=ContextTokens"}, "two roles"),
        ({"trace_columns": "tenant=none"}, "tenant=none does nothing"),
        ({"trace_time_unit": "s"}, "--trace-time-unit does nothing"),
        ({"trace_date_order": "dmy"}, "--trace-date-order does nothing"),
        ({"trace_block_size": 16}, "--trace-block-size does nothing"),
        ({"tokenizer": "x"}, "--tokenizer does nothing"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(read, flags, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, **flags)


def test_a_table_with_no_time_is_untimed_and_says_how_to_map_one(read):
    assert read("id,isl,osl,model\n1,5,3,x\n")[2:4] == (False, ())
    trace = read("when,isl,osl\n9,5,3\n2,6,4\n")
    assert (rows_of(trace), trace.timed) == ([(0, 5, 3), (0, 6, 4)], False)
    assert "--trace-columns 'time=when'" in trace.warnings[0]
    assert read(CLEAN, trace_columns="time=none")[2:4] == (False, ())


def test_labels_follow_their_rows_into_order_of_time(read):
    text = "t_s,isl,osl,tenant,priority,session\n3.5,1,1,Café,-2,x\n1,2,1,Cafè,,\n2,3,1,,7,y\n4,4,1,Cafè,1,x\n"
    workload = read(text.encode("cp1252")).workload
    assert [workload.tenant_names[index] for index in workload.tenant] == ["Cafè", "default", "Café", "Cafè"]
    assert workload.priority.tolist() == [0, 7, -2, 1]
    assert (workload.session.tolist(), workload.pause_ns) == ([-1, 0, 1, 1], None)


def test_a_tenant_is_one_however_it_is_spelled(read):
    trace = read("isl,osl,tenant\n1,1,Caf\xe9\n1,1,Cafe\u0301\n1,1,CAF\xc9\n1,1,Cafe\n")
    assert (trace.workload.tenant.tolist(), trace.workload.tenant_names) == ([0, 0, 0, 1], ("Caf\xe9", "Cafe"))
    assert "letter case" in trace.warnings[0]


def test_burstgpt_leaves_out_failures_and_keeps_ties_in_order(read):
    rows = [(8, "a", 50, 5), (5, "", 40, 0), (8, "", 30, 3), (5, "b", 20, 2), (8, "a", 60, 1)]
    text = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    text += "".join(f"{t}.0,{session},2,GPT-4,{i},{o},{i + o},API log\n" for t, session, i, o in rows)
    trace = read(text)
    assert trace.format == "BurstGPT"
    assert rows_of(trace) == [(0, 20, 2), (3 * 10**9, 50, 5), (3 * 10**9, 30, 3), (3 * 10**9, 60, 1)]
    assert trace.workload.session.tolist() == [0, 1, -1, 1]
    failures, ties = trace.warnings
    assert "Left out 1 of the trace's 5" in failures
    assert "2 requests in the same second" in ties


def test_text_stands_in_for_counts_only_where_they_are_missing(read):
    trace = read('prompt,response\n"one\ntwo three",four\n')
    assert rows_of(trace) == [(0, 4, 1)]
    assert "4 characters a token" in trace.warnings[0]
    assert rows_of(read("prompt,response\n# A title,yes\nunanswered,\nTotal,fine\n")) == [(0, 3, 1), (0, 2, 1)]
    assert rows_of(read("prompt,isl,osl\nsome words,70,8\n")) == [(0, 70, 8)]


@pytest.mark.parametrize(
    ("rows", "ends", "warning"),
    [
        ([(47, "0 1"), (32, "0 5"), (9, ""), (48, "7 8 9")], [[16, 32], [16, 32], [], [16, 32, 48]], None),
        ([(33, "[0, 1, 2]"), (32, "[0, 5]"), (17, "[0, 6]")], [[16, 32, 33], [16, 32], [16, 17]], None),
        ([(70, "0 1 2 3")], [[16, 32, 48, 64]], "taken to cover 16 tokens"),
    ],
)
def test_the_block_size_of_hash_ids_comes_from_their_counts(read, rows, ends, warning):
    trace = read("isl,osl,hash_ids\n" + "".join(f'{length},1,"{ids}"\n' for length, ids in rows))
    prefixes = trace.workload.prefixes
    assert (prefixes and [[end for end, _ in prefix] for prefix in prefixes]) == ends
    assert [warning in text for text in trace.warnings] == ([True] if warning else [])
    if not warning:
        (_, shared), (_, unshared) = prefixes[0][:2]
        assert (prefixes[1][0][1], type(shared)) == (shared, int)
        assert prefixes[1][1][1] != unshared


def test_hash_ids_in_parquet_lists(read):
    content = parquet({"isl": [47, 32], "osl": [1, 1], "hash_ids": [["a", "b"], ["a", "c"]]}, row_group_size=1)
    assert read(content).workload.prefixes == [[(16, 0), (32, 1)], [(16, 0), (32, 2)]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_short_file_with_an_escape_sequence_is_text(encoding):
    text = "isl,osl,tenant\n8,2,\x1b[31mZoë\x1b[0m\n"
    assert decode_text(text.encode(encoding)) == text
