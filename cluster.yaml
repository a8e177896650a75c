# A CPU head and autoscaling GPU workers on AWS. Run `ray up cluster.yaml` from this folder; see docs/cluster.md.
cluster_name: shardserve
max_workers: 4
idle_timeout_minutes: 10
auth_mode: token

# The launcher's security group admits only SSH from outside. `ray attach` and `ray dashboard` tunnel through that.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # so that no shard is placed here
    node_config:
      InstanceType: m7i.2xlarge
      # Name an image of your region with Ubuntu 24.04 and NVIDIA's driver 580 or later.
      ImageId: &image ami-FILL-ME-IN
      BlockDeviceMappings: &disks
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}  # the launcher looks them up
    node_config:
      InstanceType: g6.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disks

file_mounts:
  ~/shardserve: .
  # Lines such as HF_TOKEN=... and SHARDSERVE_API_KEY=... It may be empty.
  ~/shardserve.env: ~/.config/shardserve/cluster.env
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y g++ python3-dev python3-venv
  - python3 -m venv ~/venv
  - grep -q 'venv/bin' ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
head_setup_commands:
  - ~/venv/bin/pip install "ray[serve]==2.61.0" boto3 "$HOME/shardserve"
worker_setup_commands:
  - ~/venv/bin/pip install "ray[serve]==2.61.0" "$HOME/shardserve[cuda]"

# Every process of a node inherits the environment in which Ray starts.
head_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/shardserve.env; RAY_worker_niceness=0; set +a; ulimit -n 65536;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/shardserve.env; RAY_worker_niceness=0; set +a; ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
