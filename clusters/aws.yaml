# For Ray's cluster launcher: three machines on AWS. See README.md beside this file.
cluster_name: rayfl
auth_mode: token
max_workers: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `ray down` deletes the machines

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: c7i.2xlarge
      ImageId: REPLACE-WITH-AN-UBUNTU-24.04-AMI
      # For a node type without one, Ray makes a group that opens SSH to everyone.
      SecurityGroupIds: [REPLACE-WITH-YOUR-GROUP]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, VolumeType: gp3, Encrypted: true}
  worker:
    min_workers: 2  # rayfl uses the nodes that are up, and asks for no more
    max_workers: 2
    resources: {}
    node_config:
      <<: *machine

# Build the wheel first: pip wheel --no-deps --wheel-dir dist .
file_mounts:
  ~/dist: ./dist

setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update && sudo apt-get install -y python3-venv
  - python3 -m venv ~/venv
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >>~/.bashrc
  - pip install ray==2.61.0 ~/dist/rayfl-*.whl && pip install --force-reinstall --no-deps ~/dist/rayfl-*.whl
head_setup_commands:
  - pip install boto3
worker_setup_commands: []

# `ray stop` ends every Ray on a machine. These machines have no other.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=off ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
