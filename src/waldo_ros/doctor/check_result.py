"""One line of the doctor's report."""

from typing import NamedTuple


class CheckResult(NamedTuple):
    subject: str
    message: str
    suggested_fix: str = ""  # empty if the check passed

    def __str__(self) -> str:
        line = f"{self.subject}: {self.message}"
        return f"FIX  {line}\n     {self.suggested_fix}" if self.suggested_fix else f"ok   {line}"
