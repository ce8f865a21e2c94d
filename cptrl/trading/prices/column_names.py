"""The meaning of a column name, from the words in it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from cptrl.tables.table import normalize_name

# Patterns over normalised names, in order of priority.
TIME_PATTERNS = (
    "(unix|epoch).*",
    "opentime|timeopen|starttime|timeperiodstart",
    "(date|local|gmt|utc)time(utc|gmt)?|timestamp(utc|ms)?",
    "(trade|trading)?dates?(utc|gmt)?|datum|fecha|data|day|(交易)?日期",
    "time(utc|gmt)?|zeit|t|ts|(交易)?时间",
    "closetime|timeclose",
)
TIME_OF_DAY_PATTERNS = ("time(utc|gmt|stamp)?|hour|(uhr)?zeit|heure|hora|(交易)?时间",)
SYMBOL_PATTERN = (
    "(stock|trading)?(symbol|ticker)+(name|id)?|sym|tic|ric|isin|cusip|permno|instrument(id)?"
    "|(ts|sec|stock)code|.*代码"
)
_ROLE_PATTERNS = {
    "open": ("open(ing)?|o|eroffnung|ouv(erture)?|apertura|abertura|开盘价?|始値",),
    "high": ("high(est)?|h|max|hoch|(plus)?haut|maxim[oa]|最高价?|高値",),
    "low": ("low(est)?|l|min|tief|(plus)?bas|minim[oa]|最低价?|安値",),
    "close": (
        "clos(e|ing)(last)?|c|schluss(kurs)?|cloture|cierre|fechamento|收盘价?|終値",
        "last(traded?)?|ltp|zuletzt|dernier|ultimo|settle(ment)?",
        "price|kurs|nav",
        "value",
    ),
    "volume": (
        "vol(umen?)?|v|成交量|出来高",
        "(tick|real|total|base)vol(ume)?",
        "volume(?!usd|eur|currency|quote|to).*",  # base volume, before quote volume
        "volume.*",
    ),
}
_UNIT = "(usd[tc]?|eur|gbp|jpy|inr|cny)?"
_CORE_NAMES = {
    (role, tier): re.compile(f"(price|px)?({pattern})(prices?|px)?")
    for role, patterns in _ROLE_PATTERNS.items()
    for tier, pattern in enumerate(patterns)
}
_WHOLE_NAMES = {
    (role, tier): core if role == "volume" else re.compile(core.pattern + _UNIT)
    for (role, tier), core in _CORE_NAMES.items()
}
# In a name with several of these, the first wins: "Last Volume", "LOW.Close", "Open Price".
_WORD_PRIORITY = (
    *(("volume", 1), ("volume", 0), ("close", 0), ("open", 0)),
    *(("high", 0), ("low", 0), ("close", 1), ("close", 2)),
)
_QUALIFIED_RANK = 2.6  # after "Price", and before "Value"
_MAX_WORDS = 12

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+|%")
_NUMBERING = re.compile(r"^\d\d?[a-z]?[-.):_ ]+")
_ADJUSTED = re.compile("^adj(usted)?|adj(usted)?$")
_NEUTRAL_WORD = re.compile(
    rf"\d\d?|{_UNIT}|day|daily|bar|session|trade[ds]?|total|in|of|raw|unadj(usted)?|split"
)
_OTHER_QUANTITY_WORD = re.compile(
    "%|52|pre|prev|previous|prior|yesterday|next|lag|change|chg|pct|percent|returns?|log|ratio"
    "|factor|range|diff|avg|average|sma|ema|weighted|implied|reali[sz]ed|historical|interest"
    "|strike|target|limit|size|qty|quantity|time|timestamp|date|updated?"
)
_KNOWN_NAME = re.compile(
    "|".join((*TIME_PATTERNS, *TIME_OF_DAY_PATTERNS, SYMBOL_PATTERN, "feature.+"))
)


@dataclass(frozen=True)
class NameMatch:
    """What a name such as "AAPL Adj Close (USD)" says about its column."""

    role: str
    """One of open, high, low, close and volume."""
    rank: float
    """Among the columns of one role, the lowest rank is the most likely."""
    is_adjusted: bool
    affix: str = ""
    """The rest of the name, which may be a symbol."""
    qualifier: str = ""
    """`affix`, normalised and without units or numbering. The prices of one asset share it."""


def is_known(key: str) -> bool:
    """Return whether `key`, a normalised column name, is that of a price file's column."""
    return bool(_KNOWN_NAME.fullmatch(key) or _match_whole_name(key))


def has_time_word(name: str) -> bool:
    """Return whether `name` contains a word such as "date", as in "bar_date"."""
    return any(re.fullmatch("(?i)date|time|timestamp|ts|dt", x) for x in _WORD.findall(name))


@lru_cache(maxsize=1 << 14)
def match_name(name: str) -> NameMatch | None:
    """Return the role that `name` denotes, or None if it denotes another quantity."""
    words = [word.casefold() for word in _WORD.findall(name)]
    if len(words) > _MAX_WORDS or words[:1] == ["feature"]:
        return None
    if any(map(_OTHER_QUANTITY_WORD.fullmatch, words)):
        return None
    name = _NUMBERING.sub("", name)
    whole = _match_whole_name(normalize_name(name))
    if whole and whole.role != "volume":
        return whole
    partial = _match_words(name)
    if whole and partial:  # "Volume AAPL" needs both its rank and its affix
        return NameMatch("volume", whole.rank, whole.is_adjusted, partial.affix, partial.qualifier)
    return whole or partial


def _match_whole_name(key: str) -> NameMatch | None:
    core = _ADJUSTED.sub("", key)
    if key and not core:
        return NameMatch("close", 1, is_adjusted=True)
    matches = (target for target, pattern in _WHOLE_NAMES.items() if pattern.fullmatch(core))
    return next((NameMatch(role, tier, core != key) for role, tier in matches), None)


def _match_words(name: str) -> NameMatch | None:
    adjusted_words = [x for x in _WORD.finditer(name) if _ADJUSTED.fullmatch(x[0].casefold())]
    for word in reversed(adjusted_words):
        name = f"{name[: word.start()]} {name[word.end() :]}"
    words = list(_WORD.finditer(name))
    spans = [
        (normalize_name(name[first.start() : last.end()]), first.start(), last.end())
        for length in (3, 2, 1)
        for first, last in zip(words, words[length - 1 :], strict=False)
    ]
    for role, tier in _WORD_PRIORITY:
        for key, start, end in spans:
            if len(key) > 1 and _CORE_NAMES[role, tier].fullmatch(key):
                return _build_match(role, tier, bool(adjusted_words), name[:start] + name[end:])
    return _build_match("close", 3, True, name) if adjusted_words else None


def _build_match(role: str, tier: int, is_adjusted: bool, remainder: str) -> NameMatch:
    words = map(normalize_name, _WORD.findall(remainder))
    qualifier = "".join(word for word in words if not _NEUTRAL_WORD.fullmatch(word))
    rank = _QUALIFIED_RANK + tier / 10 if qualifier else tier + 0.5
    return NameMatch(role, rank, is_adjusted, remainder.strip(" _.:-/,'\"()[]"), qualifier)
