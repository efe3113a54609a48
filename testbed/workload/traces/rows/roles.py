"""Tells which column is which, from its name or from --trace-columns."""

import re
from collections.abc import Sequence

from testbed.config.tables import plain_name
from testbed.errors import InputError, choices_hint
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import TableSource

# The value in --trace-columns that does without a role.
NONE = "none"


def _counts(stems: str, only_with_tokens: str) -> set[str]:
    """`request_length` is bytes in web servers' logs, and `context_length` a model's limit."""
    tokens = ("tokens", "token", "toks", "tokencount", "tokenscount", "tokenlength", "tokenlen")
    names = {stem + end for stem in stems.split() for end in ("len", "lens", "length", "lengths", "size")}
    for stem in f"{stems} {only_with_tokens}".split():
        names |= {stem + end for end in tokens} | {f"tokens{stem}"}
    return {start + name for name in names for start in ("", "n", "num", "numberof")}


_NAMES = {
    "time": {"time", "timestamp", "timestamps", "ts", "t", "datetime", "arrival", "arrivals", "arrivaltime", "due"}
    | {"arrivaltimestamp", "arrivedat", "start", "starttime", "starttimes", "startedat", "created", "createdat"}
    | {"submittime", "submittedat", "sendtime", "sentat", "receivedat", "requesttimestamp", "epoch", "unixtime"}
    | {"timestampstart"},
    "date": {"date", "day"},
    "input": _counts("input prompt prefill", "context request in uncachedinput") | {"isl"},
    "output": _counts("output completion decode generation", "generated gen response answer out candidates") | {"osl"},
    "prompt": {"prompt", "input", "question", "instruction", "inputtext", "textinput", "prompttext"},
    "answer": {"answer", "output", "response", "completion", "outputtext", "generatedtext"},
    "messages": {"conversations", "conversation", "messages"},
    "tenant": {"tenant", "tenantid", "tenantname"},
    "priority": {"priority"},
    "session": {"session", "sessionid", "conversationid", "convid", "chatid", "providedsessionid"},
    "hash_ids": {"hashids", "blockhashes", "totalhashes", "inputsequencehashes"},
}
# Roles that qualify a request. Each may have several columns, and none of them marks a line as the header.
_QUALIFIERS = {
    "delay": {"delay", "thinktime", "thinkingtime", "pause", "turndelay"},
    "turn": {"turn", "turnindex", "turnidx", "turnnumber"},
    "parent": {"parentchatid"},
    "time_unit": {"timeunit", "timestampunit"},
    "block_size": {"blocksize", "traceblocksize", "hashblocksize"},
    "cache_salt": {"cachesalt"},
    "cache_read": _counts("", "cacheread cachereadinput inputcacheread")
    | _counts("", "cached cachedinput inputcached cachedprompt cachedcontent promptcachehit")
    | {"cacheread"},
    "cache_write": _counts("", "cachecreation cachecreationinput cachewrite cachewriteinput inputcachecreation")
    | {"cachecreation", "cachewrite"},
    "reasoning": _counts("", "reasoning reasoningoutput thinking thoughts"),
    "tool_input": _counts("", "tooluseprompt"),
    "total": _counts("", "total"),
    "max_tokens": _counts("", "max maxcompletion maxoutput maxnew"),
    "system": {"system", "systemprompt"},
    "tools": {"tools", "functions"},
    "adapter": {"adapter", "adaptername", "adapterid", "lora", "loraname", "loraid", "loraadapter"},
    "model": {"model", "modelname"},
    "status": {"status", "statuscode", "httpstatus", "finishreason", "benchmarkphase"},
    "error": {"error", "errors", "errorcode", "errormessage", "errormsg", "errortype", "iserror", "failed"},
    "success": {"success", "succeeded"},
    "cancelled": {"cancelled", "canceled", "wascancelled", "aborted"},
    "choices": {"n", "bestof", "choices", "numchoices", "candidatecount", "numreturnsequences"},
    "count": {"count", "requestcount", "numrequests", "nummodelrequests"},
    "media": {kind + end for kind in ("image", "audio", "video") for end in ("", "s", "url", "urls", "count")}
    | {"numimages", "imageuuids"},
}
# As the last part of a path, as in `retry.count` or `gen_ai.system`, these mean something else.
_WHOLE_NAMES_ONLY = ("count", "system", "image", "audio", "video")
# What a conversation, which is many requests, cannot take from its row.
_NOT_OF_A_CHAT = ("session", "hash_ids", "prompt")
_ROLE_OF = {name: role for role, names in _NAMES.items() for name in names}
_QUALIFIER_OF = {name: role for role, names in _QUALIFIERS.items() for name in names}
# A count of tokens, and the text that stands in where it is missing.
TEXT_ROLES = {"input": "prompt", "output": "answer"}
_UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nano nanos nanosecond nanoseconds",
    "min": "mins minutes",
    "h": "hours",
}
UNIT_OF = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}
_FILLERS = ("in", "utc", "unix", "epoch", "iso")


def split_unit(name: str) -> tuple[str, str | None]:
    """A time column's plain name less the unit that it ends in, and that unit."""
    # Words, since `arrival_s` is in seconds and `arrivals` need not be.
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    unit = UNIT_OF.get(words[-1]) if words else None
    if unit:
        words.pop()
    while len(words) > 1 and words[-1] in _FILLERS:
        words.pop()
    stem = "".join(words)
    if not unit and stem[:-2] in _NAMES["time"] and stem[-2:] in ("ms", "us", "ns"):
        return stem[:-2], stem[-2:]
    return stem, unit


def _role(name: str) -> str | None:
    """A field of an inner object, such as `usage.prompt_tokens`, also goes by its last part."""
    # OpenTelemetry has `usage.cache_read.input_tokens`, which is not the input.
    if (role := _QUALIFIER_OF.get(plain_name("".join(name[-200:].split(".")[-2:])))) in ("cache_read", "cache_write"):
        return role
    for part in (name[:200], name[-200:].rpartition(".")[2]):
        if role := _ROLE_OF.get(plain_name(part)):
            return role
        if split_unit(part)[0] in _NAMES["time"]:
            return "time"
    return _qualifier(name[:200])


def _qualifier(name: str) -> str | None:
    last_part = name.rpartition(".")[2]
    if role := _QUALIFIER_OF.get(plain_name(name)):
        return role
    if split_unit(last_part)[0] in _QUALIFIERS["delay"]:
        return "delay"
    if name.lower().startswith("error."):
        return "error"
    return None if plain_name(last_part) in _WHOLE_NAMES_ONLY else _QUALIFIER_OF.get(plain_name(last_part))


def _mapping(reading: ReadContext) -> dict[str, str]:
    mapping = {}
    for role, name in (reading.settings.trace_columns or {}).items():
        if role.lower() not in _NAMES | _QUALIFIERS:
            raise InputError(f"--trace-columns: {role} is not a role. {choices_hint(role, _NAMES | _QUALIFIERS)}")
        mapping[role.lower()] = str(name).strip().strip("'\"")
    return mapping


def recognised_roles(reading: ReadContext, names: Sequence[str]) -> set[str]:
    """The roles that some of these names could have."""
    mapped = {plain_name(name): role for role, name in _mapping(reading).items()}
    return {role for name in names if (role := mapped.get(plain_name(name)) or _role(name)) and role in _NAMES}


def assign_roles(reading: ReadContext, grid: TableSource) -> dict[str, list[int]]:
    """Each role's columns: `messages` or an input and an output, and any others. Raises `InputError`."""
    reading.use("trace_columns")
    mapping = _mapping(reading)
    roles: dict[str, int] = {}
    for role, name in mapping.items():
        if (index := _mapped(reading, grid.names, role, name)) is not None:
            if index in roles.values():
                raise InputError(f"--trace-columns gives the column {name} two roles. Give it one.")
            roles[role] = index
    candidates = {role: [index] for role, index in roles.items()}
    for index, name in enumerate(grid.names):
        if (own := _role(name)) and own not in mapping and index not in roles.values():
            candidates.setdefault(own, []).append(index)
    for count, text in TEXT_ROLES.items():
        candidates.pop(count if text in roles and count not in roles else text if count in candidates else "", None)
    has_lengths = all(count in candidates or text in candidates for count, text in TEXT_ROLES.items())
    if "messages" in roles or ("messages" in candidates and not has_lengths):
        candidates = {role: indices for role, indices in candidates.items() if role not in _NOT_OF_A_CHAT}
    elif has_lengths:
        candidates.pop("messages", None)
    else:
        raise _no_lengths(reading, grid, [role for role in TEXT_ROLES if not {role, TEXT_ROLES[role]} & {*candidates}])
    if idle := [role for role in mapping if role not in candidates and role in roles]:
        instead = "conversations" if "messages" in candidates else "counts of tokens"
        raise InputError(f"--trace-columns {idle[0]}= does nothing where {instead} are read. Leave it out.")
    if "date" in candidates and "time" not in candidates:
        dates = candidates.pop("date")
        # Dates with no time of day say too little of when requests come.
        if "date" in roles or ("time" not in mapping and any(":" in str(each) for each in grid.sample(dates[0]))):
            candidates["time"] = dates
    for role, indices in candidates.items():
        if len(indices) > 1 and role in _NAMES:
            first, second = (grid.names[index] for index in indices[:2])
            mend = "Rename one" if first == second else f"Choose with --trace-columns '{role}={first}'"
            raise reading.error(f"the columns {first} and {second} could both be the {role}. {mend}")
    if not candidates.keys() & {"cache_read", "cache_write", "reasoning"}:
        candidates.pop("total", None)
    return candidates


def _mapped(reading: ReadContext, names: list[str], role: str, wanted: str) -> int | None:
    for spelling in (str, plain_name, lambda name: plain_name(name.rpartition(".")[2])):
        matches = [index for index, name in enumerate(names) if spelling(name) == spelling(wanted) != ""]
        if len(matches) > 1:
            raise InputError(f"--trace-columns {role}={wanted}: {reading.path} has two such columns. Rename one.")
        if matches:
            return matches[0]
    if wanted.lower() != NONE:
        hint = choices_hint(wanted, _listed(names))
        raise InputError(f"--trace-columns {role}={wanted}: {reading.path} has no such column. {hint}")
    if role not in map(_role, names):
        raise InputError(
            f"--trace-columns {role}={NONE} does nothing: {reading.path} has no such column. Leave it out."
        )
    return None


def _no_lengths(reading: ReadContext, grid: TableSource, missing: list[str]) -> InputError:
    flag = " ".join(f"{role}=NAME" for role in missing)
    if grid.delimiter and not any(name[:1].isalpha() for name in grid.names):
        return reading.error("it has no header. Add a first line such as arrival_s,input_tokens,output_tokens")
    return reading.error(
        f"no column is recognised as the {' or the '.join(missing)} length. Its columns are: "
        f"{', '.join(_listed(grid.names)) or 'none'}. Say which is which with --trace-columns '{flag}'"
    )


def _listed(names: list[str]) -> list[str]:
    return [name[:40] if name.isprintable() else ascii(name[:40]) for name in names if name][:30]
