"""`sent.jsonl`: a site's log. A line is written before what it tells of is sent."""

import datetime
import json
from pathlib import Path

NAME = "sent.jsonl"


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME

    def write(self, event: str, **facts: object) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time, "event": event, **facts}) + "\n")
