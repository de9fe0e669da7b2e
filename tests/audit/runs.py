"""Read what the command, and a script under it, have printed."""

import json
import re

PLAIN, PATCHED, AUDITED = (), ("-m", "fsdp_clip"), ("-m", "fsdp_clip", "--audit")
STRICT = (*AUDITED, "--strict")


class Output:
    def __init__(self, text):
        self.text = text
        found = map(json.loads, re.findall(r"^result (\{.*?\})", text, re.M))
        self.ranks = sorted(found, key=lambda result: result["rank"])
        self.reports = re.findall(r"fsdp_clip audit: .*(?:\n  .*)*", text)
        self.verdicts = [re.match(r"fsdp_clip audit: (\w+)", each)[1] for each in self.reports]
        self.summaries = re.findall(r"fsdp_clip (?:summary|saw no clip):.*", text)

    def __repr__(self):
        return self.text

    def is_right(self):
        """Whether every rank's weights are those of the unsharded run."""
        return bool(self.ranks) and all(result["distance"] < 1e-5 for result in self.ranks)
