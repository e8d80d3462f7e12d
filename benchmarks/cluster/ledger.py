"""Notes each change that the S3 server accepts, as seen on the line in front of it."""

import re
from collections.abc import Callable
from typing import NamedTuple

_REQUEST = re.compile(rb"([A-Z]+) (/\S*) HTTP/1")
_TERM = re.compile(rb"\r\nx-amz-meta-psenet-term: (\d+)\r\n", re.IGNORECASE)


class Write(NamedTuple):
    host: str
    #: The term that the host last signed a write with. A deletion carries none.
    term: int
    request: str


class Ledger:
    def __init__(self) -> None:
        #: In the order of the server's answers.
        self.writes: list[Write] = []
        self._terms: dict[str, int] = {}

    def tap(self, host: str) -> tuple[Callable[[bytes], None], Callable[[bytes], None]]:
        pending: list[Write] = []

        def see_request(piece: bytes) -> None:
            if request := _REQUEST.match(piece):
                if term := _TERM.search(piece):
                    self._terms[host] = int(term[1])
                is_change = request[1] not in (b"GET", b"HEAD")
                pending[:] = [Write(host, self._terms.get(host, 0), request[0].decode())] if is_change else []

        def see_answer(piece: bytes) -> None:
            if piece.startswith(b"HTTP/1.1 2") and pending:
                self.writes.append(pending.pop())

        return see_request, see_answer

    def intrusions(self) -> list[Write]:
        """The writes that came after one of a later term, or from another host than the term's first."""
        found = []
        holder = Write("", 0, "")
        for write in self.writes:
            if write.term > holder.term:
                holder = write
            elif write[:2] != holder[:2]:
                found.append(write)
        return found
