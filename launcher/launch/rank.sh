#!/bin/sh
# Usage: rank.sh PROGRAM [ARGUMENT...]
# Runs one rank. It sets torchrun's variables from the starter's, runs the program with its output in the rank's log,
# and reports to the supervisor if the program fails.
set -u

case $LAUNCHER_VIA in
  srun) RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID ;;
  # Under mpirun, SLURM_PROCID is of no use, because it is the same for all of a node's ranks.
  openmpi) RANK=$OMPI_COMM_WORLD_RANK LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK ;;
  mpich) RANK=$PMI_RANK LOCAL_RANK=$MPI_LOCALRANKID ;;
esac
export RANK LOCAL_RANK GROUP_RANK=$((RANK / LOCAL_WORLD_SIZE))
tag=${LAUNCHER_TAG-}-$RANK
# Copy each variable of pass_env to a name that the image's own variables cannot replace. inside.sh copies it back.
for name in ${LAUNCHER_PASS_ENV-}; do eval "[ -z \"\${$name+set}\" ] || export LAUNCHER_PASSED_$name=\"\$$name\""; done

# Starters signal a rank's whole process group, so the program gets each signal too. This script waits for its exit.
trap : HUP INT TERM USR1 USR2
# Before a preemption Slurm sends TERM to everything. A resumable program ignores it and obeys the stop file.
[ -z "${LAUNCHER_RESUMABLE-}" ] || trap '' TERM
log=$LAUNCHER_RUN_DIR/logs/attempt-$LAUNCHER_ATTEMPT.rank-$RANK.log
failure_file=$LAUNCHER_RUN_DIR/attempts/$LAUNCHER_ATTEMPT/rank-$RANK.failure.json

# Print how many processes the kernel has killed for lack of memory: in this control group, or else on this node.
oom_kills() {
  v2=$(sed -n 's/^0:://p' /proc/self/cgroup) v1=$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)
  cat "/sys/fs/cgroup$v2/memory.events" "/sys/fs/cgroup/memory$v1/memory.oom_control" /proc/vmstat |
    sed -n '/^oom_kill /{p;q;}'
} 2>/dev/null
kills=$(oom_kills)

# If rank 0 runs Python, record the versions of its packages.
case $RANK:${1##*/} in 0:python*) "$1" "${0%/*}/../packages.py" 2>/dev/null ;; esac
{ LAUNCHER_RANK_TAG=$tag "$@"; } </dev/null >>"$log" 2>&1
status=$?
# If the program or one of its loader workers was killed, find out whether the kernel did it for lack of memory.
if [ $status = 137 ] || { [ $status = 1 ] && tail -n 3 "$log" | grep -q 'DataLoader worker'; }; then
  if [ "$(oom_kills)" != "$kills" ]; then
    message="The kernel killed a process for lack of memory."
    echo "$message" >>"$log"
    printf '{"cause": "host_out_of_memory", "message": "%s"}' "$message" >"$failure_file"
  fi
fi
# The report goes through the starter's output, because NFS can hide a file from the supervisor's node for a minute.
if [ $status != 0 ]; then
  if [ -s "$failure_file" ]; then
    details="\"failure\": $(cat "$failure_file")"
  else
    details="\"last_line\": \"$(tail -n 1 "$log" | cut -c 1-500 | LC_ALL=C sed 's/[\\"]/\\&/g')\""
  fi
  printf '{"rank": %s, "host": "%s", "status": %s, %s}\n' "$RANK" "${SLURMD_NODENAME:-$(uname -n)}" $status "$details" >&2
fi
/bin/sh "${0%/*}/sweep.sh" "LAUNCHER_RANK_TAG=$tag"
# Status 75 means that the rank has saved and can be continued. The starter must not see it, because the starter would
# take it for a failure and kill the ranks that are still saving.
[ $status = 75 ] || exit $status
