#!/usr/bin/env bash
# Runs a real multi-node Slurm cluster on one machine. Every host has its own network, host name and processes.
# The hosts share the file system, and can reach only each other. The script needs root, and Debian's slurm-wlm, munge
# and iproute2. With ACCT=1 the cluster also has sacct, which needs slurmdbd and mariadb-server.
#
#   testbed.sh up DIR [NODES]   start the hosts head and node1..nodeN (default 2), with 4 fake GPUs on each node
#   DIR/on head sbatch ...      run a command on a host
#   testbed.sh cut DIR node2    kill a host at once, as a power cut would
#   testbed.sh down DIR         stop all hosts
set -euo pipefail
usage() { echo "usage: $0 up DIR [NODES] | cut DIR HOST | down DIR" >&2; exit 2; }
[ $# -ge 2 ] || usage
verb=$1
dir=$(realpath -m "$2")

# Usage: boot HOST
# Starts a host that runs only munged. The host's first process just reaps orphans, and its pid goes in DIR/HOST.pid.
boot() {
  setsid unshare --net --uts --ipc --pid --fork --kill-child --mount-proc bash -c "
    hostname $1
    mount --bind '$dir/hosts' /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /run
    ip link set lo up
    mkdir -m 755 /run/munge
    munged --force --key-file '$dir/munge.key' --log-file /run/munge/log --seed-file /run/munge/seed
    touch '$dir/$1.ready'
    sleep infinity & wait" </dev/null >"$dir/$1.boot.log" 2>&1 &
  local parent=$!
  wait_for test -e "$dir/$1.ready"
  pgrep -P "$parent" >"$dir/$1.pid"
}

wait_for() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
  echo "gave up waiting for: $* (logs in $dir)" >&2
  return 1
}

check_machine() {
  local problem=
  command -v slurmctld slurmd munged ip | awk 'END { exit NR < 4 }' || problem="install slurm-wlm, munge and iproute2"
  [ "$(id -u)" = 0 ] || problem="run it as root: it makes network namespaces"
  [ ! -e "$dir/slurm.conf" ] || problem="$dir has held a testbed; take that down, and remove the folder"
  [[ $dir =~ ^[[:alnum:]/._-]+$ ]] || problem="choose a DIR without spaces or quotes: slurm.conf cannot name it"
  [ -z "$problem" ] || { echo "$0: $problem" >&2; exit 2; }
}

all_idle() { [ "$("$dir/on" head sinfo -h -p main -o '%D %T')" = "$1 idle" ]; }

write_config() {
  echo "127.0.0.1 localhost" >"$dir/hosts"
  echo "10.77.0.254 head" >>"$dir/hosts"
  for i in $(seq "$1"); do echo "10.77.0.$i node$i" >>"$dir/hosts"; done
  for i in 0 1 2 3; do mknod "$dir/gpu$i" c 1 3; done
  echo "Name=gpu File=$dir/gpu[0-3]" >"$dir/gres.conf"
  head -c 1024 /dev/urandom | install -m 400 /dev/stdin "$dir/munge.key"
  cat >"$dir/slurm.conf" <<CONF
ClusterName=testbed
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
TmpFS=/dev/shm
MailProg=/bin/true
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
# The next five settings only shorten waits. For example, without cred_expire a requeued job is held for 120 s.
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=cred_expire=5
KillWait=5
SlurmdTimeout=10
ReturnToService=2
NodeName=node[1-$1] CPUs=16 RealMemory=256000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF
  cat >"$dir/on" <<ON
#!/usr/bin/env bash
host=\$1; shift
SLURM_CONF='$dir/slurm.conf' exec nsenter -t "\$(cat '$dir'/"\$host".pid)" -n -u -i -p -m --wdns="\$PWD" "\$@"
ON
  chmod +x "$dir/on"
}

start_accounting() {
  printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=head >>"$dir/slurm.conf"
  printf '%s\n' DbdHost=head SlurmUser=root StorageType=accounting_storage/mysql StorageHost=127.0.0.1 \
    StorageUser=root "LogFile=$dir/slurmdbd.log" | install -m 600 /dev/stdin "$dir/slurmdbd.conf"
  mariadb-install-db --no-defaults --user=root --datadir="$dir/db" >"$dir/db.log" 2>&1
  "$dir/on" head setsid -f mariadbd --no-defaults --user=root --datadir="$dir/db" --socket=/run/db.sock \
    --bind-address=127.0.0.1 --skip-grant-tables >>"$dir/db.log" 2>&1
  wait_for "$dir/on" head mariadb-admin --no-defaults --socket=/run/db.sock ping
  "$dir/on" head slurmdbd
  wait_for "$dir/on" head sacctmgr -n list cluster
}

case $verb in
  up)
    nodes=${3:-2}
    check_machine
    mkdir -p "$dir/state"
    write_config "$nodes"
    boot head
    "$dir/on" head sh -c 'ip link add br0 type bridge; ip addr add 10.77.0.254/24 dev br0; ip link set br0 up'
    for i in $(seq "$nodes"); do
      mkdir "$dir/spool-node$i"
      boot "node$i"
      ip link add "to$i" netns "$(cat "$dir/head.pid")" type veth peer eth0 netns "$(cat "$dir/node$i.pid")"
      "$dir/on" head ip link set "to$i" master br0 up
      "$dir/on" "node$i" sh -c "ip addr add 10.77.0.$i/24 dev eth0; ip link set eth0 up"
    done
    [ "${ACCT:-0}" = 0 ] || start_accounting
    "$dir/on" head slurmctld
    for i in $(seq "$nodes"); do "$dir/on" "node$i" slurmd; done
    wait_for all_idle "$nodes"
    ;;
  cut)
    kill -KILL "$(cat "$dir/$3.pid")"
    rm "$dir/$3.pid"
    ;;
  down)
    for file in "$dir"/*.pid; do kill -KILL "$(cat "$file")" || true; rm "$file"; done
    ;;
  *) usage ;;
esac
