# Graphviz: the tests give it the DOT that `reactor diagram` writes.
if ! command -v dot >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends graphviz
fi
REACTOR_TEST_DOT="$(command -v dot)"
export REACTOR_TEST_DOT
