"""Drives and watches the other execution hosts with plain ssh, and never with the product."""

import re
import shlex
import shutil

from pbsreset.testing.contract.lab import LIFETIME_SECONDS, wait_until


class Cluster:
    def __init__(self, lab, others):
        self.lab = lab
        self.others = others
        self.hosts = [lab.node, *others]
        self.sister = others[-1]
        self.named = ["--server", lab.node]
        self.created = []

    def sh(self, host, text, check=True):
        shell = ["sh", "-c"] if host == self.lab.node else ["ssh", host]
        return self.lab.run(*shell, text, check=check).out

    def open(self):
        scratch = self.lab.scratch
        for host in self.others:
            self.sh(
                host,
                f"mkdir -p {scratch}/job {scratch}/bystander; chmod 1777 {scratch}\n"
                f"for at in job bystander; do ln -sf $(command -v sleep) {scratch}/$at; done",
            )
            self.lab.undo.callback(self._clean, host)
            if not self.node_state(host):
                self.lab.qmgr(f"create node {host}")
                self.created.append(host)
            if not self.mom_pid(host):
                self.sh(host, f"{self.lab.bin.parent}/libexec/pbs_init.d start >/dev/null 2>&1")
        wait_until(lambda: {*map(self.node_state, self.hosts)} == {"free"}, "free nodes", 90)

    def _clean(self, host):
        pids = [*self.processes(host), *self.processes(host, "bystander")]
        self.sh(
            host,
            f"kill -CONT $(cat {self.lab.home}/mom_priv/mom.lock); kill -9 {' '.join(pids)}\n"
            f"rm -rf {self.lab.scratch}",
        )

    def node_state(self, host):
        found = re.search(r" state = (.*)", self.lab.pbs("pbsnodes", host, check=False).out)
        return found[1] if found else ""

    def mom_pid(self, host):
        lock = f"{self.lab.home}/mom_priv/mom.lock"
        words = self.sh(host, f"ps -o pid=,stat=,comm= -p $(cat {lock})", check=False).split()
        return words[0] if words[2:] == ["pbs_mom"] and words[1][0] != "Z" else None

    def processes(self, host, name="job"):
        lines = self.sh(host, "ps -e -ww -o pid=,args=").splitlines()
        program = f"{self.lab.scratch}/{name}/sleep"
        return [words[0] for words in map(str.split, lines) if words[1:2] == [program]]

    def bystander(self, host):
        sleep = f"{self.lab.scratch}/bystander/sleep {LIFETIME_SECONDS}"
        self.sh(host, f"runuser -u {self.lab.user} -- setsid -f {sleep} </dev/null >/dev/null 2>&1")
        return wait_until(lambda: self.processes(host, "bystander"), "the bystander")

    def submit(self, hosts, text, user=None):
        select = "select=" + "+".join(f"1:ncpus=1:host={host}" for host in hosts)
        # On the job's own host, since users cannot copy output to another.
        nowhere = f"{hosts[0]}:/dev/null"
        options = ["-f", "-o", nowhere, "-e", nowhere, "-m", "n", "-l", select]
        return self.lab.pbs("qsub", *options, stdin=text, user=user or self.lab.user).out.strip()

    def start_spanning_job(self, first, sister, escapees=True):
        """On each of two hosts: a process in the task's session, and one that has left it."""
        sleep = self.lab.sleep
        task = f"setsid -f {sleep}; exec {sleep}" if escapees else f"exec {sleep}"
        spawn = f"{self.lab.bin}/pbsdsh -n 1 -- /bin/sh -c {shlex.quote(task)} &"
        before = {host: len(self.processes(host)) for host in (first, sister)}
        job = self.submit([first, sister], f"{spawn}\n{task}\n")
        wait_until(
            lambda: all(len(self.processes(h)) >= n + 1 + escapees for h, n in before.items()),
            f"job {job} to have processes on {first} and {sister}",
        )
        self.lab.wait_for_state([job], "running")
        return job

    def assert_empty(self, hosts=None):
        for host in hosts or self.hosts:
            assert self.processes(host) == [], host
            assert self.sh(host, f"ls {self.lab.home}/mom_priv/jobs") == "", host
        assert self.lab.jobs() == []

    def assert_each_host_runs_a_job(self):
        assert {host: self.node_state(host) for host in self.hosts} == dict.fromkeys(
            self.hosts, "free"
        )
        proof = self.lab.scratch / "proof"
        for host in self.hosts:
            self.submit([host], f"id -un > {proof}", self.lab.other_user)
        wait_until(lambda: not self.lab.jobs(), "a job to run on each host")
        for host in self.hosts:
            assert self.sh(host, f"cat {proof} && rm {proof}").strip() == self.lab.other_user

    def without_ssh_to(self, host):
        """An environment in which ssh finds this host's port closed."""
        folder = self.lab.scratch / "path"
        folder.mkdir()
        (folder / "ssh").write_text(
            f'#!/bin/sh\ncase " $* " in *" {host} "*) set -- -p 1 "$@";; esac\n'
            f'exec {shutil.which("ssh")} "$@"\n'
        )
        (folder / "ssh").chmod(0o755)
        return {"PATH": f"{folder}:/usr/bin:/bin"}
