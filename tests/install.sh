#!/usr/bin/env bash
# Installs what the tests need into one folder, unless it is there. Source it to get the tools on PATH.
#
# The folder is RANKWARDEN_TOOLS. The test cluster runs as an unprivileged user and hides /opt,
# /var/lib and, with Slurm, /tmp, so the folder must be readable by all and lie elsewhere. Nothing is
# installed system-wide.
set -eu -o pipefail

tools=${RANKWARDEN_TOOLS:-/var/tmp/rankwarden-tools-$(id -u)}
export RANKWARDEN_TOOLS=$tools

die() { echo "error: $*" >&2; exit 1; }

# once NAME COMMAND...: runs COMMAND with the folder for NAME, unless that very command has succeeded.
once() {
  local dir=$tools/$1; shift
  [[ $(cat "$dir/.installed" 2>/dev/null) != "$*" ]] || return 0
  echo "installing ${dir##*/} into $dir" >&2
  rm -rf "$dir"
  (umask 022; "$1" "$dir" "${@:2}")
  echo "$*" >"$dir/.installed"
}

from_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    die "the tests need micromamba, mamba or conda on PATH, to install PyTorch and Kubernetes from conda-forge"
  "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# Unpacked and not installed, so that no service starts.
unpack_debian() {
  local dir=$1 package
  mkdir -p "$dir/packages"
  (cd "$dir/packages" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
  for package in "$dir"/packages/*.deb; do dpkg -x "$package" "$dir"; done
  rm -r "$dir/packages"
}

from_debian() {
  local dir=$1 package
  command -v apt-get >/dev/null || die "the cluster tests need apt-get, to fetch containerd and nftables"
  apt-get update -qq
  unpack_debian "$@"
  # These two need the libraries that were unpacked with them.
  mkdir "$dir/wrappers"
  for package in usr/sbin/nft bin/ip; do
    [[ -x $dir/$package ]] || package=usr/$package
    printf '#!/bin/sh\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$(printf '%s:' "$dir"/{usr/,}lib/*-linux-gnu)$dir" "$dir/$package" \
      >"$dir/wrappers/${package##*/}"
    chmod 755 "$dir/wrappers/${package##*/}"
  done
}

# Those of the packages, and of what they depend on, that this system lacks.
missing_packages() {
  apt-get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'
}

# Unpacks a Chromium with those of its libraries that this system lacks.
browser_from_debian() {
  local dir=$1 missing
  command -v apt-get >/dev/null || die "the tests need apt-get to fetch Chromium, or its path in RANKWARDEN_BROWSER"
  ((EUID != 0)) || apt-get update -qq
  mapfile -t missing < <(missing_packages "$2" fonts-dejavu-core)
  ((${#missing[@]})) || die "apt-get offers no $2; name a Chromium in RANKWARDEN_BROWSER"
  unpack_debian "$dir" "${missing[@]}"
  echo "<fontconfig><dir>/usr/share/fonts</dir><dir>$dir/usr/share/fonts</dir><cachedir>$dir/cache</cachedir>" \
    "<include ignore_missing='yes'>/etc/fonts/conf.d</include></fontconfig>" >"$dir/fonts.conf"
  printf '#!/bin/sh\nFONTCONFIG_FILE=%q LD_LIBRARY_PATH=%q exec %q "$@"\n' "$dir/fonts.conf" \
    "$(printf '%s:' "$dir"/{usr/,}lib/*-linux-gnu{,/pulseaudio})$dir/usr/lib/chromium" "$dir/usr/lib/chromium/$2" >"$dir/chromium"
  chmod 755 "$dir/chromium"
}

# Debian's Alertmanager looks for its templates in /usr/share alone, so it gets a view of its own.
monitoring_from_debian() {
  local dir=$1
  apt-get update -qq
  unpack_debian "$@"
  cat >"$dir/usr/bin/alertmanager" <<END
#!/bin/sh
exec unshare --mount sh -c 'mount --bind "\$0/share" /usr/share && exec "\$0/bin/prometheus-alertmanager" "\$@"' $(printf %q "$dir/usr") "\$@"
END
  chmod 755 "$dir/usr/bin/alertmanager"
}

# Slurm and Open MPI find their parts only in /usr, so tests/support/slurm.sh mounts this folder over it.
launchers_from_debian() {
  local dir=$1 missing folder
  command -v apt-get >/dev/null || die "the launcher tests need apt-get, to fetch Slurm and Open MPI"
  apt-get update -qq
  mapfile -t missing < <(missing_packages "${@:2}")
  unpack_debian "$@" "${missing[@]}"
  # On the system, /bin and /lib are links into /usr.
  for folder in "$dir"/{bin,lib}; do
    [[ ! -d $folder ]] || cp -a "$folder" "$dir/usr"
  done
  ln -s orterun "$dir/usr/bin/mpirun"
}

# Collecting garbage among PyTorch's objects, during its import and at the exit, takes a third of the
# time of the many short jobs that the tests start. The newest PyTorch keeps Python's defaults.
python_from_conda() {
  from_conda "$@"
  echo 'import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)' \
    >"$("$1/bin/python" -c 'import site; print(site.getsitepackages()[0])')/rare_gc.pth"
}

install_python() {
  once python python_from_conda python=3.12 'pytorch=2.13=cpu_generic*' numpy tabulate pytest pytest-xdist ruff mypy shellcheck
  export PATH=$tools/python/bin:$PATH
}

from_pypi() {
  "$tools/python/bin/python" -m venv "$1"
  "$1/bin/python" -m pip install --quiet --no-cache-dir "${@:2}"
}

# An environment that adds these packages to those of install_python.
beside_pytorch() {
  "$tools/python/bin/python" -m venv --system-site-packages --without-pip "$1"
  "$1/bin/python" -m pip install --quiet --no-cache-dir "${@:2}"
}

# conda-forge has no PyTorch this new. Its wheel needs CUDA's libraries even on a CPU.
install_newest_pytorch() {
  install_python
  once newest-pytorch from_pypi torch==2.16.0 numpy pytest
}

# Takes the browser in RANKWARDEN_BROWSER, or one on PATH, before it fetches any.
install_browser() {
  export RANKWARDEN_BROWSER=${RANKWARDEN_BROWSER:-$(command -v chromium-headless-shell || command -v chromium || command -v google-chrome)}
  [[ -z $RANKWARDEN_BROWSER ]] || return 0
  once browser browser_from_debian chromium-headless-shell
  RANKWARDEN_BROWSER=$tools/browser/chromium
}

install_cluster() {
  once kubernetes from_conda kubernetes-{server,client,node}=1.34 etcd kubernetes-helm coredns openssl curl
  once debian from_debian containerd runc containernetworking-plugins busybox-static \
    nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libedit2 iproute2 libbpf1 libelf1
  once minio from_conda minio-server
  once monitoring monitoring_from_debian prometheus prometheus-alertmanager
  export PATH=$tools/monitoring/usr/bin:$PATH
  export CNI_BIN=$tools/debian/usr/lib/cni
  export PATH=$tools/kubernetes/bin:$tools/debian/wrappers:$PATH:$tools/debian/usr/bin:$tools/debian/usr/sbin:$tools/debian/bin:$tools/minio/bin
}

install_launchers() {
  install_python
  once slurm launchers_from_debian slurmctld slurmd slurm-client openmpi-bin iproute2
  once lightning beside_pytorch lightning==2.6.6
  # Apart from Lightning, which would start MPI in every job just to see whether it runs under it.
  once mpi4py beside_pytorch mpi4py==4.1.2
}

install_transformers() {
  install_python
  once transformers beside_pytorch transformers==5.17.0 accelerate==1.15.0
  export TRANSFORMERS_PYTHON=$tools/transformers/bin/python
}

install_linters() {
  install_python
  once linters from_conda cargo-deny=0.19 actionlint=1.7
  export PATH=$tools/linters/bin:$PATH
}

# Last on PATH, because twine brings a Python with it.
install_release_tools() {
  once release-tools from_conda crane syft kubernetes-helm twine
  export PATH=$PATH:$tools/release-tools/bin
}

install_ray() {
  install_launchers
  once ray beside_pytorch 'ray[train]==2.60.0'
}

(umask 022; mkdir -p "$tools")
[[ -O $tools && ! -L $tools ]] || die "$tools belongs to someone else; set RANKWARDEN_TOOLS to another folder"
