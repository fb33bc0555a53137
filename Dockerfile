# The image for cluster.yaml and cluster/rayjob.yaml: Ray, PyTorch, vLLM and shotcaller's other dependencies.
# shotcaller itself is not installed, because each job ships its own wheel.
#   docker build -t my-registry/shotcaller-base:2.61.0-py314-cu130 .
#   docker push my-registry/shotcaller-base:2.61.0-py314-cu130
FROM rayproject/ray:2.61.0-py314-cu130

# By default Ray fails a job that is pending for 900 s, although its environment may take 1,800 s to install.
ENV RAY_JOB_START_TIMEOUT_SECONDS=2100

COPY pyproject.toml .
RUN python - <<'PYTHON' > /tmp/requirements.txt
import sys
import tomllib
from importlib.metadata import version

assert sys.version_info >= (3, 14, 2), f"shotcaller needs Python 3.14.2 or newer, and the image has {sys.version}"
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["dependencies"], *project["optional-dependencies"]["vllm"], f"ray=={version('ray')}", sep="\n")
PYTHON
RUN pip install --no-cache-dir -r /tmp/requirements.txt && python -c "import ray.data, ray.serve, torch, transformers"
