"""`sent.jsonl`, the log from which a site's operator can tell what has left the site."""

import datetime
import json
from pathlib import Path

NAME = "sent.jsonl"


class AuditLog:
    """Has a line of JSON for each event. Callers write the line before they send anything."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME

    def write(self, event: str, **details: object) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time, "event": event, **details}) + "\n")
