# A real small model on llama.cpp's server, which speaks all three APIs. Tests find it by REACTOR_TEST_MODEL.
# The model's own chat template ignores tools, so tools.jinja shows it two calls to copy.

model_file="$CI_CACHE/smollm2-135m-q8.gguf"
if [ ! -x "$CI_CACHE/llama/bin/llama-server" ]; then
  micromamba create -y -q -p "$CI_CACHE/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi
if [ ! -f "$model_file" ]; then
  model_work="$(mktemp -d)"
  python3 -m venv "$model_work/venv"
  "$model_work/venv/bin/pip" install --quiet --disable-pip-version-check gguf huggingface_hub
  "$model_work/venv/bin/python" .ci/services/model/convert.py "$model_work/source" "$model_work/f16.gguf"
  "$CI_CACHE/llama/bin/llama-quantize" "$model_work/f16.gguf" "$model_file.part" Q8_0 >/dev/null
  mv "$model_file.part" "$model_file"
  rm -rf "$model_work"
fi

model_port="$(python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')"
"$CI_CACHE/llama/bin/llama-server" -m "$model_file" --host 127.0.0.1 --port "$model_port" --offline \
  -c 2048 -np 1 -t 1 --jinja --chat-template-file .ci/services/model/tools.jinja >"$CI_CACHE/llama.log" 2>&1 &
CI_STOP+=("kill $!")
export REACTOR_TEST_MODEL="http://127.0.0.1:$model_port"

python3 - <<'WAIT' || { cat "$CI_CACHE/llama.log"; false; }
import os, sys, time, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(300):
    try:
        direct.open(os.environ["REACTOR_TEST_MODEL"] + "/health", timeout=5)
        sys.exit()
    except OSError:
        time.sleep(0.2)
sys.exit("llama-server did not start")
WAIT
