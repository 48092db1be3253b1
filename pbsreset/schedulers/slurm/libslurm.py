"""The one call of Slurm's client library that no command offers. Loaded only in a worker."""

import ctypes
from ctypes import c_char_p, c_uint32, c_uint64

_NO_VALUE = 0xFFFFFFFE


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
