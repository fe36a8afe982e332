# Ray's launcher, for virtual or real machines that you reach by SSH, in any cloud or in none.
# Set the addresses, the SSH user and the image; see docs/deploy.md.
cluster_name: fairray
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  # Its user id must be 1000, as in the image, for the container to read the token.
  ssh_user: ubuntu
  # Ray copies this key to the head, where every job can read it: use one that opens these machines alone.
  ssh_private_key: ~/.ssh/fairray

docker:
  image: registry.example.com/fairray:0.1.0-cuda
  container_name: fairray
  run_options:
    - --volume=fairray-cache:/home/fairray/.cache
    - --ulimit=nofile=65536:65536
    - --init
  head_run_options: [--env-file=/etc/fairray.env]
  worker_run_options: [--gpus=all]

# The image holds everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --num-cpus=0 --num-gpus=0
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
