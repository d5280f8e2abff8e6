# What every script here begins with: the checkout's root, a scratch folder and fresh environments.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_CACHE_HOME="$scratch/cache"
# Compile the modules that are imported, once, and not all that are installed.
unset PYTHONDONTWRITEBYTECODE
export PIP_COMPILE=0

# environment 3.12: makes one with that Python, and activates it.
environment() {
  PYENV_VERSION=$1 "python$1" -m venv "$scratch/$1"  # the variable matters only under pyenv
  source "$scratch/$1/bin/activate"
}

# The README's first command, outside the checkout and without torch.
check_the_demo() (
  cd "$scratch"
  python -c "import importlib.util as u; assert not u.find_spec('torch')"
  jaxslide generate "Tell me a story about Mira." --temperature 0 </dev/null | grep 'name is Mira'
)

# on_trained_weights FLAGS...: runs tests on the 270M model, if there is a way to get it.
on_trained_weights() {
  if [ ! -f ../shared/real_weights.py ]; then
    echo "NOT CHECKED: there are no trained weights."
    return
  fi
  weights=$(python ../shared/real_weights.py)
  # One process with XLA's optimisations on: these programs run long enough to need them.
  JAXSLIDE_TEST_CHECKPOINT="$weights/hf" JAXSLIDE_TEST_GGUF="$weights/model.gguf" XLA_FLAGS="" \
    pytest --numprocesses=0 -s "$@"
}
