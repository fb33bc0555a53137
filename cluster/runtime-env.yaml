# Ships shotcaller to every node of a running cluster. From the repository's root, after `make wheel`:
#   ray job submit --runtime-env cluster/runtime-env.yaml -- shotcaller run --pool P --queries Q --out DIR
working_dir: dist
# Ray reuses a pip environment whose text it has seen, so this file names the wheel with its SHA-256.
pip: dist/requirements.txt
config:
  # The default, 600, is too short where a node must download torch and vLLM. Ray also fails a job that is pending for
  # 900 s, unless the head has RAY_JOB_START_TIMEOUT_SECONDS, which the Dockerfile sets.
  setup_timeout_seconds: 1800
