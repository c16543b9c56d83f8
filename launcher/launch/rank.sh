#!/bin/sh
# Usage: rank.sh PROGRAM [ARGUMENT...]
# Turns the starter's variables into torchrun's, runs the program with its output in this rank's log, and tells the
# supervisor if it fails.
set -u

case $LAUNCHER_VIA in
  srun) RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID ;;
  # Not SLURM_PROCID, which under mpirun is the same for all of a node's ranks.
  openmpi) RANK=$OMPI_COMM_WORLD_RANK LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK ;;
  mpich) RANK=$PMI_RANK LOCAL_RANK=$MPI_LOCALRANKID ;;
esac
export RANK LOCAL_RANK GROUP_RANK=$((RANK / LOCAL_WORLD_SIZE))
tag=${LAUNCHER_TAG-}-$RANK

# Starters signal a rank's whole process group, so the program gets its own copy, and we stay to see it end.
trap : HUP INT TERM USR1 USR2
{ LAUNCHER_RANK_TAG=$tag "$@"; } </dev/null >>"$LAUNCHER_RUN_DIR/logs/attempt-$LAUNCHER_ATTEMPT.rank-$RANK.log" 2>&1
status=$?

# Through the starter's own output: a file written here could stay hidden from the supervisor's node for a minute.
[ $status = 0 ] || echo "rank $RANK on $(uname -n) ended with status $status" >&2
/bin/sh "${0%/*}/sweep.sh" "LAUNCHER_RANK_TAG=$tag"
# 75 is "saved, continue me". The starter must not take it for a failure, and kill ranks that are still saving.
[ $status = 75 ] || exit $status
