#!/bin/sh
# Checks fastmon on this machine's GPUs; --help says how. A packed folder has this file as check-gpu.
set -eu

case $0 in
  */*) folder=${0%/*} ;;
  *) folder=. ;;
esac
[ ! -d "$folder/tests/hardware" ] || folder=$folder/tests/hardware

if ! python=$(command -v "${FASTMON_PYTHON:-python3}" || command -v "${FASTMON_PYTHON:-python}"); then
  echo "check-gpu: ${FASTMON_PYTHON:-python3} was not found. Set FASTMON_PYTHON to a Python with PyTorch." >&2
  exit 1
fi
exec "$python" "$folder/check_gpu.py" "$@"
