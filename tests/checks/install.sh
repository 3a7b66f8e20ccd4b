# Tests each way to install the committed code, in a new environment outside the checkout.
wheel
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$root" "$scratch/clone"
cp -r examples "$scratch"
cd "$scratch"

# install ARGUMENT...: runs pip install in a new environment.
install() {
  echo "pip install $*"
  python3 -m venv --clear env
  env/bin/pip install --quiet --disable-pip-version-check "$@"
}
# bare COMMAND...: runs the command with no compiler or MPI on the path.
bare() { env -i PATH="$scratch/env/bin:$scratch/tools" "$@"; }
mkdir tools
for tool in sh true ip tc nsenter unshare; do
  ln -s "$(PATH=$PATH:/usr/sbin:/sbin type -P $tool)" tools
done

for source in "$scratch/clone" "git+file://$scratch/clone" "$root"/dist/*.tar.gz; do
  install "$source"
  bare thinwire run -n 2 examples/average.py
done

install --only-binary=:all: "$root"/dist/*.whl
bare thinwire info
bare thinwire run -n 2 examples/average.py
bare python - <<'END'
import importlib.util, pathlib, re, sys
import thinwire

assert importlib.util.find_spec("torch") is None
package = pathlib.Path(thinwire.__file__).parent
assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
loaded = re.findall(r"/\S*lib(?:hwy|mpi|cuda|nccl)\S*", pathlib.Path("/proc/self/maps").read_text())
assert loaded and all(path.startswith(sys.prefix) for path in loaded), loaded
END

for torch in 'torch==2.6.*' torch; do
  env/bin/pip install --quiet --disable-pip-version-check --upgrade "$torch"
  bare thinwire info | grep pytorch
  bare thinwire demo --steps 3
done
bare thinwire run -n 2 examples/fsdp.py # This example needs the newer PyTorch.
cd "$root"
