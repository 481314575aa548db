from tests.latency.pretend import machine  # noqa: F401
