# Temporal's development server, from conda-forge. Tests connect by REACTOR_TEST_TEMPORAL.

temporal_program="$CI_CACHE/temporal/bin/temporal"
if [ ! -x "$temporal_program" ]; then
  rm -rf "$CI_CACHE/temporal"
  micromamba create -q -y -p "$CI_CACHE/temporal" -c conda-forge temporalio-cli
fi
temporal_port="$(python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')"
export REACTOR_TEST_TEMPORAL="127.0.0.1:$temporal_port"

"$temporal_program" server start-dev --headless --ip 127.0.0.1 --port "$temporal_port" >"$CI_CACHE/temporal.log" 2>&1 &
CI_STOP+=("kill $!")

temporal_deadline=$((SECONDS + 60))
until "$temporal_program" operator namespace describe -n default --address "$REACTOR_TEST_TEMPORAL" >/dev/null 2>&1; do
  if [ "$SECONDS" -ge "$temporal_deadline" ]; then
    tail -n 20 "$CI_CACHE/temporal.log" >&2
    echo "Temporal did not start within 60 s" >&2
    exit 1
  fi
  sleep 0.5
done
