"""What stands for `cupy.cuda.nccl`, with the signatures of CuPy 14.2. MPI moves the bytes."""

import os

import numpy as np
from mpi4py import MPI

from tests.cuda import fake_cupy

available = True
NCCL_SUM, NCCL_MAX, NCCL_MIN = 0, 2, 3
NCCL_UINT8, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 1, 4, 7, 8
_OPERATIONS = {NCCL_SUM: MPI.SUM, NCCL_MAX: MPI.MAX, NCCL_MIN: MPI.MIN}
_DTYPES = {NCCL_UINT8: "u1", NCCL_INT64: "i8", NCCL_FLOAT32: "f4", NCCL_FLOAT64: "f8"}


def get_unique_id():
    return os.urandom(128)


def _array(address, count, datatype):
    dtype = np.dtype(_DTYPES[datatype])
    return np.frombuffer(fake_cupy.memory_at(address, count * dtype.itemsize), dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        self._all = MPI.COMM_WORLD.Dup()
        assert (ndev, rank) == (self._all.size, self._all.rank)
        assert self._all.allgather(commId) == [commId] * ndev and len(commId) == 128
        assert len(set(self._all.allgather(fake_cupy.current.device))) == ndev

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        arrays = (_array(address, count, datatype) for address in (sendbuf, recvbuf))
        self._all.Allreduce(*arrays, _OPERATIONS[op])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        received = _array(recvbuf, count * self._all.size, datatype)
        self._all.Allgather(_array(sendbuf, count, datatype), received)

    def destroy(self):
        self._all.Free()
        print("The communicator is destroyed.")
