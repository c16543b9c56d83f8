#!/bin/sh
# Usage: apptainer.sh apptainer|singularity ARGUMENT...
# Runs Apptainer so that its image stays mounted after a TERM. Without setuid, a squashfuse process mounts the image
# file. The TERM that Slurm sends to a whole job would end that process, and the rank would die of a bus error before
# it could save. So this script puts a squashfuse that ignores TERM first on PATH.
set -eu
shims=$(mktemp -d)
trap 'rm -r "$shims"' EXIT
trap : HUP INT TERM  # the runtime is sent these signals too, and this script waits for its exit

for name in squashfuse_ll squashfuse; do
  if real=$(command -v $name); then
    ln -s "$real" "$shims/$name.real"
    cat >"$shims/$name" <<'SHIM'
#!/bin/sh
trap '' TERM
exec "$0.real" "$@"
SHIM
    chmod +x "$shims/$name"
  fi
done
PATH=$shims:$PATH "$@"
