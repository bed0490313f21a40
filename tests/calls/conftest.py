from tests.faults.conftest import bank, flat, gate, log, maybe_log, path, way  # noqa: F401
