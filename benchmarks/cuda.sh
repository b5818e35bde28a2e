#!/bin/sh
# Every GPU check in one table; cuda.py says how.
exec python3 "$(dirname "$0")/cuda.py" "$@"
