"""Jobs of two users, of which a reset may remove only one user's."""


class TwoUsers:
    """The same mix of jobs for both users. Those of `other_user` must be spared."""

    def __init__(self, lab):
        self._lab = lab
        for user in (lab.user, lab.other_user):
            sleep = lab.sleeper(f"job/{user}")
            escapes = "escapees" in lab.features
            escape = f"setsid -w sh -c '{sleep} &'\n" if escapes else ""
            lab.start(f"{escape}exec {sleep}", user=user)
            lab.submit(user=user, state="queued")
            lab.submit(user=user, state="held")
            if "arrays" in lab.features:
                lab.start(f"exec {sleep}", user=user, array=2)
        self._bystander = lab.bystander()
        self._spared = [job for job in lab.jobs() if job.user == lab.other_user]
        self._rest = self._others_processes_and_the_rest()

    def _others_processes_and_the_rest(self):
        lab = self._lab
        return lab.processes(f"job/{lab.other_user}"), lab.configuration(), lab.daemon_pids()

    def assert_only_the_others_are_left(self):
        lab = self._lab
        assert lab.processes(f"job/{lab.user}") == []
        assert sorted(lab.jobs()) == sorted(self._spared)
        assert self._others_processes_and_the_rest() == self._rest
        assert self._bystander.poll() is None
        lab.assert_runs_a_job()
