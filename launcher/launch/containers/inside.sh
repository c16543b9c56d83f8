#!/bin/sh
# Usage: inside.sh CODE_PATH [NAME=VALUE...] -- PROGRAM [ARGUMENT...]
# Runs inside the image. It sets the job's variables, puts CODE_PATH first on PYTHONPATH, and runs the program. The
# variables come as arguments, because no runtime splits or evaluates arguments and the image cannot override them.
set -eu

# Usage: give NAME VALUE
# Exports a variable, with the notes by which environment.py keeps it from a job that the program submits.
give() {
  case $1 in LAUNCHER_* | *[!A-Za-z0-9_]*) ;; *)
    eval "[ -z \"\${$1+set}\" ] || [ \"\${LAUNCHER_GIVEN_$1+set}\" ] || export LAUNCHER_EARLIER_$1=\"\$$1\""
    export "LAUNCHER_GIVEN_$1=$2"
    ;;
  esac
  export "$1=$2"
}

LAUNCHER_CODE=$1
shift
while [ "$1" != -- ]; do
  give "${1%%=*}" "${1#*=}"
  shift
done
shift
for name in ${LAUNCHER_PASS_ENV-}; do
  eval "[ -z \"\${LAUNCHER_PASSED_$name+set}\" ] || export $name=\"\$LAUNCHER_PASSED_$name\""
done
give PYTHONPATH "$LAUNCHER_CODE${PYTHONPATH:+:$PYTHONPATH}"
trap : HUP INT TERM USR1 USR2  # the program is sent these signals too, and this script waits for its exit
[ -z "${LAUNCHER_RESUMABLE-}" ] || trap '' TERM  # rank.sh ignored TERM too, but the runtime has reset it

if [ "$1" = python ] && ! command -v python >/dev/null; then
  shift
  set -- python3 "$@"
fi
# If rank 0 runs Python, record the versions of the image's packages.
case $RANK:${1##*/} in 0:python*) "$1" "${0%/*}/../../packages.py" 2>/dev/null || true ;; esac
# Under Docker and Podman, lifeline.sh writes the status file. It signals this pid, so the program must replace this shell.
[ -n "${LAUNCHER_STATUS_FILE-}" ] || exec "$@"
exec 0<>"$LAUNCHER_STATUS_FILE"
status=0
(exec "$@") </dev/null || status=$?
printf '%-3s\n' $status >&0
exit $status
