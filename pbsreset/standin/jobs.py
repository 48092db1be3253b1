"""The life of a job in the server. Keys that start with an underscore are never shown."""

from __future__ import annotations

import subprocess
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from pbsreset.standin import objects
from pbsreset.standin.datastore import Tables
from pbsreset.standin.layout import HOST, log
from pbsreset.standin.library import NOT_PERMITTED, Attributes

_SUBSTATES = {"Q": "10", "H": "20", "W": "30", "B": "70", "S": "43", "F": "92", "X": "92"}
_STARTING, _RUNNING = "41", "42"
_KILL_DELAY = "10"


class Jobs:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.rows = tables["job"]
        self.active = {name: job for name, job in self.rows.items() if job["job_state"] in "RS"}
        self.exits: dict[str, int | None] = {}
        """How the jobs ended that a qsub is waiting for. None if they did not run."""

    def update(self, name: str, state: str, **more: str) -> None:
        job = self.rows[name]
        job.update({"job_state": state, "substate": _SUBSTATES.get(state, _RUNNING), **more})
        self._tables.put("job", name, job)
        self.active.pop(name, None)
        if state in "RS":
            self.active[name] = job

    def subjobs(self, parent: str) -> list[str]:
        count = int(self.rows[parent].get("_subjobs", 0))
        first = int(self.rows[parent].get("array_indices_submitted", "0").partition("-")[0])
        return [parent.replace("[]", f"[{first + index}]") for index in range(count)]

    def submit(self, user: str, job: Attributes) -> str:
        queue = job["queue"] = job.get("queue") or self._tables.server.get("default_queue", "")
        if queue not in self._tables["queue"]:
            raise objects.unknown("queue")
        if self._tables["queue"][queue].get("enabled") != "True":
            raise OSError(15021, "Queue is not enabled")
        first, _, last = job.get("array_indices_submitted", "").partition("-")
        job.update(Job_Owner=f"{user}@{HOST}", euser=user)
        job.setdefault("ctime", str(int(time.time())))
        job["_subjobs"] = str(int(last) + 1 - int(first) if last else 0)
        name = objects.new_id(self._tables, "%d[]" if last else "%d")
        held = "Hold_Types" in job or "depend" in job
        self.rows[name] = job
        self.update(name, "H" if held else "W" if "Execution_Time" in job else "Q")
        for index, subjob in enumerate(self.subjobs(name), int(first or 0)):
            self.rows[subjob] = job | {"array_id": name, "array_index": str(index), "_subjobs": "0"}
            self.update(subjob, "Q")
        log("server_priv/accounting", f"Q;{name};user={user} queue={queue}")
        return name

    def cycle(self, nodes: dict[str, Attributes]) -> None:
        """First come, first served, on the nodes that are usable. A waiting job waits for ever."""
        free = Counter({name: int(nodes[name]["resources_available.ncpus"]) for name in nodes})
        for job in self.active.values():
            free[job["exec_host"].partition("/")[0]] -= int(job["Resource_List.ncpus"])
        for name, job in self.rows.items():
            if job["job_state"] == "H" and "depend" in job and "Hold_Types" not in job:
                earlier = [self.rows.get(other, {}) for other in job["depend"].split(":")[1:]]
                if all(other.get("job_state", "F") == "F" for other in earlier):
                    self.update(name, "Q")
            parent = self.rows.get(job.get("array_id", ""), job)
            if job["job_state"] != "Q" or "[]" in name or parent["job_state"] not in "QB":
                continue
            needed = int(job["Resource_List.ncpus"])
            node = next((node for node in nodes if needed <= max(free[node], 0)), None)
            if node and self._tables["queue"][job["queue"]].get("started") == "True":
                free[node] -= needed
                self.update(name, "R", substate=_STARTING, exec_host=f"{node}/0")
                if parent is not job:
                    self.update(job["array_id"], "B")

    def exchange(self, report: dict[str, dict[str, Any]]) -> dict[str, Attributes]:
        """Take the MoM's account of its jobs, and give it the server's."""
        orders = {}
        for name, job in list(self.active.items()):
            seen = report.get(name)
            if seen is None and "_ending" in job:
                self.finish(name, None)
            elif seen is None and job["substate"] != _STARTING:
                self.update(name, "Q")
            elif seen is None:
                orders[name] = job
            elif "held" in seen:
                self.update(name, "H", Hold_Types="s", comment=seen["held"])
            elif "exit" in seen:
                self.finish(name, seen["exit"])
            else:
                if job["substate"] == _STARTING:
                    self.update(name, "R", session_id=str(seen["sid"]), stime=str(int(time.time())))
                orders[name] = {key: job[key] for key in ("job_state", "_ending") if key in job}
        return orders

    def finish(self, name: str, status: int | None) -> None:
        job = self.rows[name]
        self.update(name, "X" if "array_id" in job else "F")
        if status is not None:
            self.update(name, job["job_state"], Exit_status=str(status))
        log("server_priv/accounting", f"E;{name};user={job['euser']} Exit_status={status}")
        if "block" in job:
            self.exits[name] = status
        if parent := job.get("array_id"):
            if all(self.rows[subjob]["job_state"] == "X" for subjob in self.subjobs(parent)[::-1]):
                self.finish(parent, 0)
        elif "_purge" in job or self._tables.server.get("job_history_enable") != "True":
            self.purge(name)

    def purge(self, name: str) -> None:
        for doomed in [*self.subjobs(name), name]:
            self._tables.put("job", doomed, None)

    def purge_history(self) -> None:
        for name in [name for name, job in self.rows.items() if job["job_state"] == "F"]:
            self.purge(name)

    def delete(self, name: str, user: str, extend: str, *, manager: bool, mom_is_up: bool) -> None:
        job = self.rows.get(name)
        if job is None:
            raise objects.unknown("job")
        if not manager and job["euser"] != user:
            raise OSError(NOT_PERMITTED, "Unauthorized Request ")
        if job["job_state"] == "F" and "deletehist" in extend:
            return self.purge(name)
        if job["job_state"] in "FX":
            raise OSError(15139, "Job has finished")
        parts = [p for p in self.subjobs(name) or [name] if self.rows[p]["job_state"] != "X"]
        forced = "force" in extend and (manager or not mom_is_up)
        if not (forced or mom_is_up) and any(part in self.active for part in parts):
            raise OSError(15070, "Server could not connect to MOM")
        log("server_priv/accounting", f"D;{name};requestor={user}@{HOST}")
        if job["euser"] != user and "nomail" not in extend:
            self._mail(name, job)
        if "deletehist" in extend:
            job["_purge"] = ""
        for part in parts:
            if part in self.active and not forced:
                delay = self._tables["queue"][job["queue"]].get("kill_delay", _KILL_DELAY)
                self.update(part, "R", _ending=delay)
            else:
                self.finish(part, None)
        return None

    def _mail(self, name: str, job: Attributes) -> None:
        settings = self._tables.server
        if "a" in job.get("Mail_Points", "a"):
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [settings["mailer"], "-f", settings["mail_from"], job["Job_Owner"]]
                subprocess.run(command, input=f"Subject: PBS JOB {name}\n".encode(), timeout=5)
