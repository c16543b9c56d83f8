#!/bin/sh
# Usage: lifeline.sh PROGRAM [ARGUMENT...]
# The first process of a Docker or Podman container. Such a container belongs to a daemon, so Slurm's KILL ends only
# its client. But that closes our input, and then we end the container.
exec 3<&0
"$@" 3<&- &
program=$!
(
  trap '' TERM INT
  while read -r _; do :; done <&3
  kill -KILL $program
) 2>/dev/null &
watcher=$!

trap 'kill -TERM $program; interrupted=1' TERM INT
interrupted=1
while [ "$interrupted" ]; do
  interrupted=
  wait $program
  status=$?
done
kill -KILL $watcher
exit "$status"
