"""Submits single jobs over one connection: `submit.py LIBPBS USER COUNT`. qsub is too slow."""

import ctypes
import os
import pwd
import socket
import sys
from ctypes import POINTER, c_char_p, c_int, c_void_p


class Attribute(ctypes.Structure):
    pass


Attribute._fields_ = [
    ("next", POINTER(Attribute)),
    ("name", c_char_p),
    ("resource", c_char_p),
    ("value", c_void_p),
    ("op", c_int),
]


def submit(library: str, user: pwd.struct_passwd, count: int) -> None:
    host = socket.gethostname()
    job = {
        "Job_Name": "benchmark",
        "executable": "/bin/sleep",
        "argument_list": "<jsdl-hpcpa:Argument>3600</jsdl-hpcpa:Argument>",
        "Output_Path": f"{host}:/dev/null",
        "Error_Path": f"{host}:/dev/null",
        "Variable_List": f"PBS_O_HOME={user.pw_dir},PBS_O_WORKDIR={user.pw_dir}",
        # What qsub adds when it is given no options.
        "Checkpoint": "u",
        "Hold_Types": "n",
        "Join_Path": "n",
        "Keep_Files": "n",
        "Mail_Points": "a",
        "Priority": "0",
        "Rerunable": "TRUE",
    }
    # libpbs frees and replaces some values, so they must come from malloc.
    strdup = ctypes.CDLL(None).strdup
    strdup.restype = c_void_p
    attributes = None
    for name, value in job.items():
        link = Attribute(attributes, name.encode(), None, strdup(value.encode()), 0)
        attributes = ctypes.pointer(link)
    pbs = ctypes.CDLL(library)
    pbs.pbs_submit.restype = pbs.pbs_geterrmsg.restype = c_char_p
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    if (connection := pbs.pbs_connect(None)) < 0:
        sys.exit("cannot connect to the server")
    for _ in range(count):
        if not pbs.pbs_submit(connection, attributes, None, b"", None):
            sys.exit(f"a job was refused: {pbs.pbs_geterrmsg(connection)}")


if __name__ == "__main__":
    submit(sys.argv[1], pwd.getpwnam(sys.argv[2]), int(sys.argv[3]))
