#!/bin/sh
# Usage: sweep.sh NAME=VALUE
# Kills every process on this node that has NAME=VALUE in its environment. Slurm itself ends the processes that a rank
# leaves behind only on clusters where it tracks jobs with cgroups.
grep -lszxF -e "$1" /proc/[0-9]*/environ | while IFS=/ read -r _ _ pid _; do
  kill -KILL "$pid" 2>/dev/null
done
exit 0
