# An autoscaling GPU cluster on AWS. Set the five values marked CHANGE, then:
#   ray up cluster.yaml
#   ray dashboard cluster.yaml    # an SSH tunnel; keep it open and submit as cluster/runtime-env.yaml shows
#   ray down cluster.yaml
cluster_name: shotcaller
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token  # `ray up` creates ~/.ray/auth_token if you have none, and copies it to every node

provider:
  type: aws
  region: us-west-2  # CHANGE to your bucket's region
  cache_stopped_nodes: false  # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

docker:
  # CHANGE to where you pushed the Dockerfile's image. A private one needs a `docker login` in initialization_commands.
  image: my-registry/shotcaller-base:2.61.0-py314-cu130
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # runs the driver and takes no tasks
    node_config:
      InstanceType: m6i.2xlarge
      # CHANGE to a profile that may manage EC2, use your bucket, read the image's SSM parameter and pass the
      # workers' role (iam:PassRole). Ray's default profile cannot pass a role.
      IamInstanceProfile: {Name: shotcaller-head}
      # CHANGE to a group that admits its own members, and SSH from your address only.
      # Without one, Ray creates a group that opens SSH to everyone.
      SecurityGroupIds: &groups [sg-CHANGE]
      # Ray's default image has a driver too old for CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1  # a 70B model takes 140 GB, in addition to the machine and container images
          Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: g6e.48xlarge  # 8 L40S of 48 GB; p5.48xlarge has 8 H100 and as many CPUs
      InstanceMarketOptions: {MarketType: spot}  # remove for on-demand
      # CHANGE to a profile that may use your bucket. By default workers have no role, so no S3.
      IamInstanceProfile: {Name: shotcaller-worker}
      SecurityGroupIds: *groups
      ImageId: *image
      BlockDeviceMappings: *disk

setup_commands: []  # the image has the dependencies, and each job installs shotcaller

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
