"""The names that each role's column usually has, in the form that `plain_name` gives."""

from collections.abc import Iterable
from itertools import product

from testbed.config.tables import plain_name
from testbed.workload.traces.cells.time_units import TIME_NAMES, split_unit

_COUNT_PREFIXES = ("", "n", "num", "numberof")
_TOKEN_SUFFIXES = ("tokens", "token", "toks", "tokencount", "tokenscount", "tokenlength", "tokenlen")
_LENGTH_SUFFIXES = ("len", "lens", "length", "lengths", "size")
_MAX_NAME_CHARACTERS = 200


def _joined(starts: Iterable[str], ends: Iterable[str]) -> set[str]:
    return {start + end for start, end in product(starts, ends)}


def _token_names(stems: str) -> set[str]:
    """Returns the names that say `tokens`, such as `numprompttokens` and `tokensin`, for each of the words."""
    names = _joined(stems.split(), _TOKEN_SUFFIXES) | _joined(["tokens"], stems.split())
    return _joined(_COUNT_PREFIXES, names)


def _length_names(stems: str, token_only_stems: str) -> set[str]:
    """Returns the names that say `tokens` or `length`.

    Some words count only with `tokens`: `request_length` is bytes in web logs, and `context_length` a model's limit.
    """
    lengths = _joined(_COUNT_PREFIXES, _joined(stems.split(), _LENGTH_SUFFIXES))
    return lengths | _token_names(f"{stems} {token_only_stems}")


# Roles that have one column at most. The line with the most of their names is the header.
MAIN_ROLES = {
    "time": TIME_NAMES,
    "date": {"date", "day"},
    "input": _length_names("input prompt prefill", "context request in uncachedinput") | {"isl"},
    "output": _length_names("output completion decode generation", "generated gen response answer out candidates")
    | {"osl"},
    "prompt": {"prompt", "input", "question", "instruction", "inputtext", "textinput", "prompttext"},
    "answer": {"answer", "output", "response", "completion", "outputtext", "generatedtext"},
    "messages": {"conversations", "conversation", "messages"},
    "tenant": {"tenant", "tenantid", "tenantname"},
    "priority": {"priority"},
    "session": {"session", "sessionid", "conversationid", "convid", "chatid", "providedsessionid"},
    "hash_ids": {"hashids", "blockhashes", "totalhashes", "inputsequencehashes"},
}
# Roles that qualify a request. Each may have several columns, and none of them marks a line as the header.
QUALIFYING_ROLES = {
    "delay": {"delay", "thinktime", "thinkingtime", "pause", "turndelay"},
    "turn": {"turn", "turnindex", "turnidx", "turnnumber"},
    "parent": {"parentchatid"},
    "time_unit": {"timeunit", "timestampunit"},
    "block_size": {"blocksize", "traceblocksize", "hashblocksize"},
    "cache_salt": {"cachesalt"},
    "cache_read": _token_names("cacheread cachereadinput inputcacheread")
    | _token_names("cached cachedinput inputcached cachedprompt cachedcontent promptcachehit")
    | {"cacheread"},
    "cache_write": _token_names("cachecreation cachecreationinput cachewrite cachewriteinput inputcachecreation")
    | {"cachecreation", "cachewrite"},
    "reasoning": _token_names("reasoning reasoningoutput thinking thoughts"),
    "tool_input": _token_names("tooluseprompt"),
    "total": _token_names("total"),
    "max_tokens": _token_names("max maxcompletion maxoutput maxnew"),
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
# A count of tokens, and the text that stands in where it is missing.
TEXT_ROLES = {"input": "prompt", "output": "answer"}
# As the last part of a path, as in `retry.count` or `gen_ai.system`, these mean something else.
_WHOLE_NAMES_ONLY = ("count", "system", "image", "audio", "video")
_MAIN_ROLE_BY_NAME = {name: role for role, names in MAIN_ROLES.items() for name in names}
_QUALIFYING_ROLE_BY_NAME = {name: role for role, names in QUALIFYING_ROLES.items() for name in names}


def usual_role(name: str) -> str | None:
    """Returns the role that a column's name suggests. A path, as in `usage.prompt_tokens`, also goes by its end."""
    head = name[:_MAX_NAME_CHARACTERS]
    path = name[-_MAX_NAME_CHARACTERS:].split(".")
    # OpenTelemetry has `usage.cache_read.input_tokens`, which is not the input.
    role = _QUALIFYING_ROLE_BY_NAME.get(plain_name("".join(path[-2:])))
    if role in ("cache_read", "cache_write"):
        return role
    return _main_role(head) or _main_role(path[-1]) or _qualifying_role(head)


def _main_role(name: str) -> str | None:
    if role := _MAIN_ROLE_BY_NAME.get(plain_name(name)):
        return role
    if split_unit(name).stem in TIME_NAMES:
        return "time"
    return None


def _qualifying_role(name: str) -> str | None:
    if role := _QUALIFYING_ROLE_BY_NAME.get(plain_name(name)):
        return role
    last_part = name.rpartition(".")[2]
    if split_unit(last_part).stem in QUALIFYING_ROLES["delay"]:
        return "delay"
    if name.lower().startswith("error."):
        return "error"
    if plain_name(last_part) in _WHOLE_NAMES_ONLY:
        return None
    return _QUALIFYING_ROLE_BY_NAME.get(plain_name(last_part))
