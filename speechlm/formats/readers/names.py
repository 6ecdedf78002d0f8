"""What the name of a manifest, a folder or a mark says: its set, and the shards it goes with.

The role of a set is "train", "valid" or "test".
"""

import re
from functools import lru_cache

from speechlm.formats.listing import MANIFEST_NAME

# In this order, so that ESPnet's train_dev is a validation set.
ROLES = {
    "test": re.compile("(test|testing|tst|eval|evaluation)(set|data)?"),
    "valid": re.compile("(valid|val|validation|dev|devel|development)(set|data)?"),
    "train": re.compile("(train|training)(set|data)?"),
}
HOLD_OUT = re.compile(r"h[eo]ld[ _-]?out", re.IGNORECASE)
"""It is not for training, but may be for validation or for testing."""
_SETS = "|".join(word.pattern for word in (*ROLES.values(), HOLD_OUT))
_LISTED = "(list|filelist|set|split|ids?|files?|utts?|speakers?|spks?|labels?)"
SET_LIST_NAME = re.compile(
    rf"({_LISTED}[._-])*({_SETS})([._-]{_LISTED})*\.((?P<plain>txt|lst|list)|[ct]sv|jsonl?)",
    re.IGNORECASE,
)
_TABLE_NAME = re.compile(r"(?!\.)(.*[._])?(text(\..+)?|segments|(utt|spk|reco)2\w+)(\.txt)?")
_NUMBER = re.compile(r"[._-]?((part|shard|chunk)[._-]?)?(?<![v0-9])[0-9]+(-of-[0-9]+)?|\.a[a-z]$")
_HASH = re.compile(r"[._-]?([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,})")


def may_be_read(name: str) -> bool:
    """Whether a new file of this name, in a folder that a reader has listed, could count."""
    return any(kind.fullmatch(name) for kind in (MANIFEST_NAME, _TABLE_NAME, SET_LIST_NAME))


def words_of(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?i)no[_-](?=dev|test)", "no", name).lower())


@lru_cache(256)
def role_of(name: str) -> str | None:
    words = [] if HOLD_OUT.search(name) else words_of(name)
    return next((role for role, word in ROLES.items() if any(map(word.fullmatch, words))), None)


def is_mark(name: str) -> bool:
    return bool(role_of(name) or HOLD_OUT.search(name))


def is_plain_role(name: str) -> bool:
    """As `train` and `train.00.jsonl` are, and `train_other` is not."""
    return any(word.fullmatch(series_of(name)) for word in ROLES.values())


def suffix_of(name: str) -> str:
    """`jsonl` for a.jsonl.01.gz."""
    match = MANIFEST_NAME.fullmatch(name)
    return ((match and match["format"]) or name.rpartition(".")[2]).lower()


def stem_of(name: str) -> str:
    """The name without suffix and compression: `a.01` for a.jsonl.01.gz."""
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", name.lower())
    before, dot, after = name.rpartition(f".{suffix_of(name)}")
    return before + after if dot else name


def _without_hash(name: str) -> str:
    """The stem. Spark, pandas and Hugging Face put a hash in each Parquet file's name."""
    return _HASH.sub("", stem_of(name)) if suffix_of(name) == "parquet" else stem_of(name)


def series_of(name: str) -> str:
    """What the shards of one manifest have in common."""
    return _NUMBER.sub("", _without_hash(name))


def shape_of(name: str, number: re.Pattern[str] = _NUMBER) -> str:
    """What the manifests of a corpus's sets have in common: the stem without number and role."""
    stem = number.sub("", _without_hash(name))
    return re.sub("[a-z]+", lambda word: "" if role_of(word[0]) else word[0], stem)
