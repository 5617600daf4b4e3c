import os
import shutil
import tempfile

from graphkiln.options import TABLE


def pytest_configure(config):
    """Runs before xdist starts its workers, which therefore inherit this environment."""
    for option in TABLE.values():
        if option.variable:
            os.environ.pop(option.variable, None)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "GRAPHKILN_CACHE_DIR" not in os.environ:
        cache = os.environ["GRAPHKILN_CACHE_DIR"] = tempfile.mkdtemp(prefix="graphkiln-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache))
