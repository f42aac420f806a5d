# For Ray's cluster launcher: three machines on Google Cloud. See README.md beside this file.
cluster_name: rayfl
auth_mode: token
max_workers: 2

provider:
  type: gcp
  project_id: REPLACE-WITH-YOUR-PROJECT
  region: us-west1
  availability_zone: us-west1-a
  cache_stopped_nodes: false  # `ray down` deletes the machines

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config: &machine
      machineType: n2-standard-8
      # Otherwise Ray takes the region's first subnet, and a project's default network opens SSH to everyone.
      networkInterfaces:
        - subnetwork: regions/us-west1/subnetworks/rayfl
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  worker:
    min_workers: 2  # rayfl uses the nodes that are up, and asks for no more
    max_workers: 2
    resources: {CPU: 8}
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
  - pip install google-api-python-client cryptography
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
