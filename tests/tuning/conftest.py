from tests.tuning.scripted import script  # noqa: F401
