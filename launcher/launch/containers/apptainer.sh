#!/bin/sh
# Usage: apptainer.sh apptainer|singularity ARGUMENT...
# Runs Apptainer so that its image stays mounted after a TERM. Without setuid, FUSE programs such as squashfuse mount
# the image file. The TERM that Slurm sends to a whole job would end them, and the rank would die of a bus error before
# it could save. So this script makes Apptainer find versions of those programs that ignore TERM.
set -eu
shims=$(mktemp -d)
trap 'rm -r "$shims"' EXIT
trap : HUP INT TERM  # the runtime is sent these signals too, and this script waits for its exit

build=$("$1" buildcfg 2>/dev/null) || true
build_setting() { printf '%s\n' "$build" | sed -n "s/^$1=//p"; }
bundled=$(build_setting LIBEXECDIR)/apptainer/bin

for name in squashfuse_ll squashfuse fuse-overlayfs fuse2fs; do
  if real=$(command -v "$bundled/$name" || command -v $name); then
    mkdir -p "$shims/real"
    # The program is called by its own path, because a bundled one may be a script that finds its files by that path.
    printf '%s' "$real" >"$shims/real/$name"
    cat >"$shims/$name" <<'SHIM'
#!/bin/sh
trap '' TERM
IFS= read -r real <"${0%/*}/real/${0##*/}"
exec "$real" "$@"
SHIM
    chmod +x "$shims/$name"
  fi
done

# Apptainer prefers its bundled programs to those on PATH, but not to a folder that its configuration puts before
# $PATH. Only an installation without setuid accepts a user's copy of the configuration.
configuration=${APPTAINER_CONFIG_FILE:-$(build_setting APPTAINER_CONF_FILE)}
if grep -qsF "$bundled/" "$shims"/real/* && [ -r "$configuration" ] && [ ! -u "$bundled/starter-suid" ]; then
  setting='^[[:space:]]*binary path[[:space:]]*=[[:space:]]*'
  folders=$(sed -n "s/$setting//p" "$configuration")
  # shellcheck disable=SC2016  # Apptainer expands this $PATH
  default='$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'
  case ${folders:=$default} in *"\$PATH:"*)
    { sed "/$setting/d" "$configuration"; printf '\nbinary path = %s\n' "$shims:$folders"; } >"$shims/apptainer.conf"
    runtime=$1
    shift
    set -- "$runtime" "--config=$shims/apptainer.conf" "$@"
    ;;
  esac
fi
PATH=$shims:$PATH "$@"
