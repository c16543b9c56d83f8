#!/bin/sh
# srun's task epilog: kills what a rank left behind on its node, found by the tag that rank.sh gave it.
# Slurm does this itself only where it tracks jobs with cgroups.
set -u

grep -lszxF "LAUNCHER_RANK_TAG=$LAUNCHER_TAG-$SLURM_PROCID" /proc/[0-9]*/environ | while IFS=/ read -r _ _ pid _; do
  kill -KILL "$pid" 2>/dev/null
done
exit 0
