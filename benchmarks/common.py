"""What the workloads share."""

import hashlib
import json
import time

TEXT_BYTES = 500


def config(thread="t"):
    return {"configurable": {"thread_id": thread}, "recursion_limit": 10**7}


def timed(call, *args):
    began = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - began, result


def text(role, number):
    """A message's content, which is like no other's."""
    return hashlib.shake_128(f"{role}{number}".encode()).hexdigest(TEXT_BYTES // 2)


def fingerprint(result):
    return hashlib.sha256(json.dumps(result).encode()).hexdigest()
