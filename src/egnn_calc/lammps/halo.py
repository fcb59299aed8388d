"""Moving rows between atoms and their ghosts. LAMMPS says which atom a ghost copies, but not which rank owns it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse


class Alone:
    """The little of a communicator that one rank needs, so that it runs without mpi4py."""

    rank, size = 0, 1

    def allreduce(self, value: Any) -> Any:
        return value

    def alltoall(self, values: Sequence[Any]) -> Sequence[Any]:
        return values


class Halo:
    """The `Ghosts` of one rank, for as long as no rank's atom IDs change. An atom with several images travels once."""

    def __init__(self, comm: Any, tags: np.ndarray, owned: int) -> None:
        """`tags` holds the IDs of the owned atoms, then of the ghosts."""
        self.comm, self.tags, self.owned = comm, tags.copy(), owned
        distinct, copy_of = np.unique(tags[owned:], return_inverse=True)
        ranks, rows = _owners(comm, tags[:owned], distinct)
        order = np.argsort(ranks, kind="stable")
        self._slots = np.argsort(order)[copy_of]  # of each ghost, among the rows that arrive
        wanted = _by_rank(rows, ranks, comm.size)
        asked = comm.alltoall(wanted)
        self._rows = np.concatenate(asked)  # of the owned atoms, in the order that they leave
        self._arriving, self._leaving = (np.cumsum([0, *map(len, parts)]) for parts in (wanted, asked))
        self._neighbours = np.flatnonzero(np.diff(self._arriving) + np.diff(self._leaving)).tolist()
        self._into_slots, self._into_rows = _adder(self._slots, len(distinct)), _adder(self._rows, owned)
        self.sent = 0  # bytes so far, to other ranks

    def fetch(self, values: np.ndarray) -> np.ndarray:
        return self._swap(values.take(self._rows, axis=0), self._leaving, self._arriving).take(self._slots, axis=0)

    def deliver(self, values: np.ndarray) -> np.ndarray:
        return self._into_rows @ self._swap(self._into_slots @ values, self._arriving, self._leaving)

    @property
    def foreign(self) -> int:
        """The number of other ranks' atoms among the ghosts."""
        return int(self._arriving[-1] - np.diff(self._arriving)[self.comm.rank])

    def _swap(self, values: np.ndarray, leaving: np.ndarray, arriving: np.ndarray) -> np.ndarray:
        """The two arrays hold where each rank's rows begin."""
        values = np.ascontiguousarray(values)
        received, requests = np.empty((arriving[-1], values.shape[1]), values.dtype), []
        for rank in self._neighbours:
            out, into = values[leaving[rank] : leaving[rank + 1]], received[arriving[rank] : arriving[rank + 1]]
            if rank == self.comm.rank:
                into[:] = out
            else:
                requests += [self.comm.Irecv(into, rank), self.comm.Isend(out, rank)]
                self.sent += out.nbytes
        for request in requests:
            request.Wait()
        return received


def _owners(comm: Any, own: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rank and row of each wanted ID. Rank `ID % size` keeps the address of an ID, so none holds them all."""
    addresses = np.column_stack([own, np.full(len(own), comm.rank), np.arange(len(own))]).astype(np.int64)
    kept = np.concatenate(comm.alltoall(_by_rank(addresses, own % comm.size, comm.size)))
    kept = kept[np.argsort(kept[:, 0])]
    questions = comm.alltoall(_by_rank(wanted, wanted % comm.size, comm.size))
    answers = np.concatenate(comm.alltoall([kept[np.searchsorted(kept[:, 0], asked)] for asked in questions]))
    return tuple(answers[np.argsort(answers[:, 0]), 1:].T)  # type: ignore[return-value]


def _by_rank(values: np.ndarray, ranks: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(values[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks, minlength=size))[:-1])


def _adder(rows: np.ndarray, count: int) -> sparse.csc_array:
    """The matrix that adds row n of its operand to row `rows[n]` of `count`."""
    return sparse.csc_array((np.ones(len(rows), np.float32), rows, np.arange(len(rows) + 1)), (count, len(rows)))
