# Debian's Chromium, which Playwright drives in the tests of the chat page and the log viewer.
if ! command -v chromium >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
fi
REACTOR_TEST_CHROMIUM="$(command -v chromium)"
export REACTOR_TEST_CHROMIUM
