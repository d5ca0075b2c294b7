"""Compares what each caller was told with the servers' ledger, while the run goes on.

An ended call takes two bytes of memory. All else about it goes to the file `calls`.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import IntEnum

import toolq

# No fault lasts for a tenth of this, so a call that is still open is lost.
LONGEST_CALL_SECONDS = 120
NEVER_ENDED = "accepted calls that never ended"
RAN_TWICE = "unrepeatable calls that ran twice"
RAN_TOO_OFTEN = "repeatable calls that ran over three times"
NOT_IN_LEDGER = "completed calls that aren't in the ledger"
WRONG_RESULT = "completed calls with another's result"
RAN_UNANNOUNCED = "calls that ran and whose error says they didn't"
UNEXPLAINED = "calls with an error that no fault explains"
SCRIPT_FAILED = "steps of scripts that failed"
PROMISES = (
    *(NEVER_ENDED, RAN_TWICE, RAN_TOO_OFTEN, NOT_IN_LEDGER),
    *(WRONG_RESULT, RAN_UNANNOUNCED, UNEXPLAINED, SCRIPT_FAILED),
)


class Told(IntEnum):
    NOTHING = 0
    COMPLETED = 1
    MAY_HAVE_RUN = 2
    DID_NOT_RUN = 3


@dataclass(slots=True)
class Call:
    number: int
    caller: str
    server: str
    user: str | None
    began: float
    key: str | None = None
    id: str | None = None  # a step has its script's

    @property
    def tool(self):
        return f"mcp__{self.server}__{'again' if is_repeatable(self.number) else 'once'}"

    @property
    def arguments(self):
        return {"number": self.number}


def is_repeatable(number):
    return number % 3 == 0


class Accounts:
    def __init__(self, folder):
        self.open = {}  # by number
        self.broken = {promise: {} for promise in PROMISES}  # each has the numbers of its calls, in order
        self.by_caller = defaultdict(Counter)  # of the accepted calls that have ended
        self.endings = Counter()
        self.not_accepted = 0
        self._told, self._runs = bytearray(), bytearray()
        self._unjudged = []
        self._journal = (folder / "calls").open("w")
        self._ledger, self._half_a_line = (folder / "ledger").open("a+b"), b""

    def close(self):
        self._journal.close()
        self._ledger.close()

    @property
    def ended(self):
        return self.endings.total()

    @property
    def ran_again(self):
        return sum(runs > 1 for number, runs in enumerate(self._runs) if is_repeatable(number))

    def begin(self, caller, server):
        number = len(self._told)
        self._told.append(Told.NOTHING)
        self._runs.append(0)
        user = f"user-{number % 82}" if number % 2 else None
        call = self.open[number] = Call(number, caller, server, user, time.time())
        return call

    def end(self, call, outcome):
        """Takes a result or an exception."""
        if isinstance(outcome, toolq.Result):
            ending, told, words = "completed", Told.COMPLETED, outcome.text
            self._note(WRONG_RESULT, call.number, words != str(call.number))
        else:
            ending, words = getattr(outcome, "code", type(outcome).__name__), str(outcome)
            told = Told.MAY_HAVE_RUN if getattr(outcome, "may_have_run", True) else Told.DID_NOT_RUN
            expected = "server_error" if is_repeatable(call.number) else "interrupted"
            self._note(UNEXPLAINED, call.number, ending != expected)
        call.id = call.id or getattr(outcome, "call_id", None)
        self.endings[ending] += 1
        counts = self.by_caller[call.caller]
        counts["calls"] += 1
        counts["completed"] += told is Told.COMPLETED
        counts["for a user"] += call.user is not None
        counts["with a key"] += call.key is not None
        self._settle(call, told, f"{ending} {words!r}")

    def end_unaccepted(self, call, error):
        """The caller was refused, or asked after a submit that went unanswered and found no call. It mustn't run."""
        self.not_accepted += 1
        self._settle(call, Told.DID_NOT_RUN, f"not accepted: {error.code} {error.message!r}")

    def end_with_script(self, step, why):
        self._note(SCRIPT_FAILED, step.number)
        self._settle(step, Told.MAY_HAVE_RUN, f"its script failed: {why!r}")

    def check(self):
        """Judges the calls that have ended or run since the last time. A server writes its line before it answers."""
        *lines, self._half_a_line = (self._half_a_line + self._ledger.read()).split(b"\n")
        ran = [int(line.partition(b" ")[0]) for line in lines]
        for number in ran:
            self._runs[number] = min(self._runs[number] + 1, 255)
        for number in {*ran, *self._unjudged}:
            self._judge(number, self._told[number], self._runs[number])
        self._unjudged.clear()
        too_old = time.time() - LONGEST_CALL_SECONDS
        self.broken[NEVER_ENDED] |= {number: None for number, call in self.open.items() if call.began < too_old}
        self._journal.flush()

    def _judge(self, number, told, runs):
        if (told, runs) != (Told.COMPLETED, 1):
            self._note(RAN_TWICE, number, runs > 1 and not is_repeatable(number))
            self._note(RAN_TOO_OFTEN, number, runs > 3)
            self._note(NOT_IN_LEDGER, number, told == Told.COMPLETED and not runs)
            self._note(RAN_UNANNOUNCED, number, told == Told.DID_NOT_RUN and runs)

    def _note(self, promise, number, is_broken=True):
        if is_broken:
            self.broken[promise][number] = None

    def _settle(self, call, told, words):
        del self.open[call.number]
        self._told[call.number] = told
        self._unjudged.append(call.number)
        facts = f"{call.number} {call.began:.3f} {time.time():.3f} {call.id} {call.server} {call.user} {call.key}"
        self._journal.write(f"{facts} ({call.caller}) {words}\n")
