#!/bin/sh
# Usage: rank.sh PROGRAM [ARGUMENT...]
# Turns the starter's variables into torchrun's, sends the output to this rank's log, and becomes the program.
set -eu

case $LAUNCHER_VIA in
  srun) RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID ;;
esac
GROUP_RANK=$((RANK / LOCAL_WORLD_SIZE))
export RANK LOCAL_RANK GROUP_RANK LAUNCHER_RANK_TAG="${LAUNCHER_TAG-}-$RANK"

exec </dev/null >>"$LAUNCHER_RUN_DIR/logs/attempt-$LAUNCHER_ATTEMPT.rank-$RANK.log" 2>&1
exec "$@"
