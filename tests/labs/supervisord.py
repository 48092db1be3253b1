"""A real supervisord, for the length of one test."""

import shutil
import subprocess

import pytest

_CONTROL = """
[unix_http_server]
file = %(here)s/supervisord.sock
[supervisorctl]
serverurl = unix://%(here)s/supervisord.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
"""
_MAIN = """
[supervisord]
nodaemon = true
logfile = %(here)s/supervisord.log
pidfile = %(here)s/supervisord.pid
childlogdir = %(here)s
[include]
files = %(here)s/*.program
"""


class Supervisord:
    def __init__(self, lab, programs, reachable=True):
        if not shutil.which("supervisord"):
            pytest.skip("needs supervisord")
        self._lab, self._folder = lab, lab.scratch / "supervisord"
        self._folder.mkdir()
        self._file = self._folder / "main.conf"
        self._file.write_text(_MAIN + _CONTROL * reachable)
        for name, command in programs.items():
            text = f"[program:{name}]\ncommand = {command}\nautorestart = true\n"
            (self._folder / f"{name}.program").write_text(text)
        # Name the file by a relative path: a lab kills what has its folder on the command line.
        self._process = lab.spawn(
            "supervisord",
            "-c",
            self._file.name,
            cwd=self._folder,
            environment={"PWD": str(self._folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        self.pid = self._process.pid
        lab.undo.callback(self._process.wait)
        lab.undo.callback(self._process.terminate)

    def control(self, *words):
        self._lab.run("supervisorctl", "-c", self._file, *words)

    def starts(self, name):
        return (self._folder / "supervisord.log").read_text().count(f"spawned: '{name}'")
