#!/bin/sh
# Usage: sweep.sh NAME=VALUE
# Kills the processes of this node that inherited that variable. Slurm ends what a rank leaves behind only where it
# tracks jobs with cgroups.
grep -lszxF -e "$1" /proc/[0-9]*/environ | while IFS=/ read -r _ _ pid _; do
  kill -KILL "$pid" 2>/dev/null
done
exit 0
