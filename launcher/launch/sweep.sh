#!/bin/sh
# srun's task epilog: kills what a rank left behind on its node, found by the environment that it inherited.
# Slurm does this itself only where it tracks jobs with cgroups.
set -u

# Start again without that environment, so as not to find ourselves.
[ $# -gt 0 ] || exec env -i PATH=/usr/bin:/bin /bin/sh "$0" "LAUNCHER_TAG=$LAUNCHER_TAG" "SLURM_PROCID=$SLURM_PROCID"

grep -lszxF -e "$1" /proc/[0-9]*/environ | while IFS=/ read -r _ _ pid _; do
  if grep -qszxF -e "$2" "/proc/$pid/environ"; then kill -KILL "$pid" 2>/dev/null; fi
done
exit 0
