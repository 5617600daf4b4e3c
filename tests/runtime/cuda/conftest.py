from tests.cuda.standin import gpu, machine  # noqa: F401
