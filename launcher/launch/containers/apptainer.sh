#!/bin/sh
# Usage: apptainer.sh apptainer|singularity ARGUMENT...
# Without setuid, an image file is mounted by a squashfuse process. The TERM that Slurm sends to a whole job would end
# that, and the rank would die of a bus error before it could save. So the runtime is handed one that ignores TERM.
set -eu
shims=$(mktemp -d)
trap 'rm -r "$shims"' EXIT
trap : HUP INT TERM  # the runtime gets its own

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
