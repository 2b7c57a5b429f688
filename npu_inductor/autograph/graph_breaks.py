"""The record of a place where Dynamo ended a graph."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    reason: str  # Dynamo's, and then why autograph left the line to Python, if it did
    location: str  # the user's file and line
    advice: str = ""

    @property
    def text(self) -> str:
        return f"{self.reason} {self.advice}".rstrip()
