#!/bin/sh
# Usage: term_notice.sh [PID]
# Waits for TERM, and then prints a record for the supervisor. At the start of a preemption's GraceTime, Slurm sends
# TERM to every process of the job's steps, but none to the supervisor. With a PID, this script ends with that process.
trap '' HUP INT USR1 USR2
trap 'echo "{\"received\": \"TERM\"}"; exit 0' TERM
while kill -0 "${1:-$$}" 2>/dev/null; do
  sleep 2 >/dev/null 2>&1 &
  wait
done
