"""Tells dates and times from other texts. Which day one means never matters here."""

import re

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATES = [
    r"\d{4}([-/.])\d\d?\1\d\d?",  # 2031-03-01
    r"\d\d?([-/.]) ?\d\d?\2 ?\d\d(?:\d\d)?",  # 1.3.2031 or 03/01/31
    r"(?:19|20)\d\d-(?:0[1-9]|1[012]|q[1-4])",  # 2031-03 or 2031-Q1
    r"\d{4}年\d\d?月\d\d?日",
    rf"{_DAY}[- /]?{_MONTH}[- /,]*\d\d(?:\d\d)?",  # 1st March 2031
    rf"{_MONTH}[- ](?:{_DAY},? )?\d{{4}}",  # March 1, 2031
]
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?))?"
_PATTERN = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:{'|'.join(_DATES)})(?:,?[t ]{_TIME})?|{_TIME}", re.IGNORECASE
)


def is_date(text: str) -> bool:
    """Whether a text is a date, a time or both, in one of the usual spellings."""
    return len(text) < 64 and bool(_PATTERN.fullmatch(text))
