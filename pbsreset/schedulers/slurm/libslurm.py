"""The calls of Slurm's client library that no command offers. Loaded only in a worker."""

import ctypes
from ctypes import c_char_p, c_int, c_uint16, c_uint32, c_uint64

_NO_VALUE, _NO_SHORT_VALUE, _ANY_USER = 0xFFFFFFFE, 0xFFFE, 0xFFFFFFFF
_REQUEST_NODE_REGISTRATION_STATUS = 1001
_ANSWER_MILLISECONDS = 1000
# A slurm_msg_t, with room to spare. From 21.08 to 26.05 it begins with the address, and in a new
# one the type and the protocol, which follows it, are the first two fields that have no value.
_Message = c_uint16 * 2048


class _StepId(ctypes.Structure):
    _fields_ = (("sluid", c_uint64), ("job", c_uint32), ("component", c_uint32), ("step", c_uint32))


class Client:
    def __init__(self, path: str, version: str) -> None:
        # The plugins that it loads look up its symbols.
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL, use_errno=True)
        self._library.slurm_strerror.restype = c_char_p
        self._takes_step_id = version >= "25.11"

    def connect(self) -> None:
        self._library.slurm_init(None)

    def complete(self, job: int, status: int) -> None:
        """Report that a job is over, as salloc does when its command has ended."""
        step = _StepId(0, job, _NO_VALUE, _NO_VALUE)
        named = ctypes.byref(step) if self._takes_step_id else c_uint32(job)
        if self._library.slurm_complete_job(named, c_uint32(status)):
            code = ctypes.get_errno()
            raise OSError(code, self._library.slurm_strerror(code).decode())

    def ask_to_register(self, slurmds: "list[tuple[str, int]]") -> None:
        """Send slurmctld's own request to each address and port. Its answer goes to slurmctld."""
        for address, port in slurmds:
            message, status = _Message(), c_int()
            self._library.slurm_msg_t_init(message)
            pairs = enumerate(zip(message, message[1:]))
            kind = next(index for index, pair in pairs if set(pair) == {_NO_SHORT_VALUE})
            message[kind] = _REQUEST_NODE_REGISTRATION_STATUS
            self._library.slurm_set_addr(message, c_uint16(port), address.encode())
            self._library.slurm_msg_set_r_uid(message, c_uint32(_ANY_USER))
            self._library.slurm_send_recv_rc_msg_only_one(
                message, ctypes.byref(status), _ANSWER_MILLISECONDS
            )
