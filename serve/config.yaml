# The endpoint on a running Ray cluster:
#   make wheel && cp dist/*.whl /mnt/shared/ && serve deploy build/serve.yaml
# Change the paths and the resources. With no SHOTCALLER_TOKEN, it accepts only requests from the node itself.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # for other machines: 0.0.0.0, and a token
  port: 8000
logging_config: {enable_access_log: false}
applications:
  - name: shotcaller
    import_path: shotcaller.serve.app:build
    runtime_env:
      # The wheel, where every node can read it. Omit this if the nodes' image has shotcaller. Ray reuses an environment
      # whose text it has seen, so `make wheel` copies this file to build/serve.yaml with the wheel's hash filled in.
      pip: ["shotcaller @ file:///mnt/shared/shotcaller-0.1.0-py3-none-any.whl#sha256=WHEEL_HASH"]
      config: {setup_timeout_seconds: 1800}
      # The token comes from the nodes' environment, such as a Kubernetes secret, or from here:
      # env_vars: {SHOTCALLER_TOKEN: ...}
    args:  # the flags of `shotcaller serve`, except --host, --port and --replicas
      pool: s3://my-bucket/pool.parquet
      index: s3://my-bucket/shotcaller-index
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    deployments:
      - name: Endpoint
        ray_actor_options: {num_cpus: 4, num_gpus: 1}
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 32
