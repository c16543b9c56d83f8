#!/bin/sh
# Usage: inside.sh CODE_PATH [NAME=VALUE...] -- PROGRAM [ARGUMENT...]
# Runs in the image. The job's variables come as arguments: no runtime splits or evaluates those, and the image's own
# variables cannot replace them.
set -eu
LAUNCHER_CODE=$1
shift
while [ "$1" != -- ]; do
  export "${1?}"
  shift
done
shift
for name in ${LAUNCHER_PASS_ENV-}; do
  eval "[ -z \"\${LAUNCHER_PASSED_$name+set}\" ] || export $name=\"\$LAUNCHER_PASSED_$name\""
done
export PYTHONPATH="$LAUNCHER_CODE${PYTHONPATH:+:$PYTHONPATH}"
[ -z "${LAUNCHER_RESUMABLE-}" ] || trap '' TERM  # as in rank.sh: the runtime has undone that

if [ "$1" = python ] && ! command -v python >/dev/null; then
  shift
  set -- python3 "$@"
fi
case $RANK:${1##*/} in 0:python*) "$1" "${0%/*}/../../packages.py" 2>/dev/null || true ;; esac
exec "$@"
