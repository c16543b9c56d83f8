#!/bin/sh
# Usage: inside.sh CODE_PATH [NAME=VALUE...] -- PROGRAM [ARGUMENT...]
# Runs inside the image. It sets the job's variables, puts CODE_PATH first on PYTHONPATH, and becomes the program. The
# variables come as arguments, because no runtime splits or evaluates arguments and the image cannot override them.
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
[ -z "${LAUNCHER_RESUMABLE-}" ] || trap '' TERM  # rank.sh ignored TERM too, but the runtime has reset it

if [ "$1" = python ] && ! command -v python >/dev/null; then
  shift
  set -- python3 "$@"
fi
# If rank 0 runs Python, record the versions of the image's packages.
case $RANK:${1##*/} in 0:python*) "$1" "${0%/*}/../../packages.py" 2>/dev/null || true ;; esac
exec "$@"
