# One worker node with all of the machine's GPUs, in place of the CPU ones:
#   docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up --build --wait
services:
  head:
    image: &image fairray:0.1.0-cuda
    build:
      args: {DEVICE: cuda}
  worker:
    image: *image
    command: ray start --block --address=head:6379 --object-store-memory=1000000000
    shm_size: 16gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  mlflow: {image: *image}
  bucket: {image: *image}
