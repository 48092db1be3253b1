"""Makes timed calls in a warm process: one JSON line in, one out. It may run in PTL's Python."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def reset(**options: Any) -> Callable[[], object]:
    import pbsreset

    return functools.partial(pbsreset.reset, **options)


@functools.cache
def _ptl_server() -> Any:
    from ptl.utils.pbs_testsuite import PtlConfig, Server

    PtlConfig()
    return Server()


@functools.cache
def _ptl_test() -> Any:
    from ptl.utils.pbs_testsuite import PBSTestSuite, PtlConfig

    PtlConfig()
    members = {"use_cur_setup": False, "runTest": lambda self: None}
    suite: Any = type("Suite", (PBSTestSuite,), members)
    suite.setUpClass()
    test = suite()
    test.setUp()
    return test


def ptl_cleanup_jobs() -> Callable[[], object]:
    return functools.partial(_ptl_server().cleanup_jobs)


def ptl_between_tests() -> Callable[[], object]:
    test = _ptl_test()
    return lambda: (test.tearDown(), test.setUp())


def serve() -> None:
    calls: list[Callable[..., Callable[[], object]]] = [reset, ptl_cleanup_jobs, ptl_between_tests]
    makers = {maker.__name__: maker for maker in calls}
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, options, only_prepare = json.loads(line)
        reply: dict[str, object]
        try:
            call = makers[name](**options)
            start = time.perf_counter()
            result = None if only_prepare else call()
            reply = {"own_seconds": time.perf_counter() - start}
            if strategy := getattr(result, "strategy", None):
                reply["strategy"] = strategy
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
