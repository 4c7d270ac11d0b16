from importlib.util import find_spec

# Triton is installed on Linux alone.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
