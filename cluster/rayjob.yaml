# One run on a dedicated cluster, for KubeRay 1.6 or newer. Set the values marked CHANGE, then:
#   make wheel
#   kubectl create configmap shotcaller-wheel --from-file=dist
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shotcaller
spec:
  # CHANGE the paths and flags.
  entrypoint: >-
    shotcaller run --pool s3://my-bucket/pool.parquet --queries s3://my-bucket/queries.parquet
    --model Qwen/Qwen2.5-7B-Instruct --out s3://my-bucket/runs/first
  backoffLimit: 3  # a retry gets a new cluster, and resumes from what --out holds
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    pip: ["/wheel/shotcaller-0.1.0-py3-none-any.whl[vllm]"]
    config: {setup_timeout_seconds: 1800}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay creates the token and stores it in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP  # unreachable from outside Kubernetes
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}  # runs the driver and takes no tasks
      template:
        spec:
          serviceAccountName: &account shotcaller  # CHANGE to an account whose IAM role may use your bucket
          restartPolicy: Never
          containers:
            - name: ray-head
              # CHANGE to where you pushed the Dockerfile's image.
              image: &image my-registry/shotcaller-base:2.61.0-py314-cu130
              resources:
                limits: {cpu: 4, memory: 24Gi}
              volumeMounts: &mounts
                - {name: wheel, mountPath: /wheel}
          volumes: &volumes
            - {name: wheel, configMap: {name: shotcaller-wheel}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {disable-usage-stats: "true"}
        template:
          spec:
            serviceAccountName: *account
            restartPolicy: Never
            tolerations:  # spot nodes are supported; add their taint here if they have one
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:  # CHANGE to fit your GPU nodes; a 70B model takes 140 GB of disk
                  limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi, ephemeral-storage: 300Gi}
                volumeMounts: *mounts
            volumes: *volumes
