# Ray, MLflow on PostgreSQL, and S3-compatible storage, on one machine. See docs/deploy.md.
#   docker/make-env
#   docker compose -f docker/compose.yaml up --build --wait
name: fairray

x-fairray: &fairray
  image: fairray:0.1.0-cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-storage-key: &storage-key
  AWS_ACCESS_KEY_ID: ${STACK_STORAGE_KEY:?run docker/make-env}
  AWS_SECRET_ACCESS_KEY: ${STACK_STORAGE_SECRET:?run docker/make-env}

x-storage-client: &storage-client
  <<: *storage-key
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_DEFAULT_REGION: us-east-1

x-ray-node: &ray-node
  <<: *fairray
  # Holds Ray's object store, and the batches on their way from the loader's processes.
  shm_size: 4gb
  volumes: ["cache:/home/fairray/.cache"]
  environment: &ray-token
    RAY_AUTH_TOKEN: ${STACK_RAY_TOKEN:?run docker/make-env}

x-patience: &patience {interval: 10s, timeout: 10s, start_period: 5m, retries: 6}

services:
  head:
    <<: *ray-node
    # The one build, whose image the other services use.
    build: {context: .., dockerfile: docker/Dockerfile}
    pull_policy: build
    command: >-
      ray start --block --head --port=6379 --dashboard-host=0.0.0.0
      --num-cpus=0 --num-gpus=0 --object-store-memory=1000000000
    # A job's driver runs here, and alone talks to the storage and to MLflow.
    environment:
      <<: [*ray-token, *storage-client]
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${STACK_MLFLOW_PASSWORD:?run docker/make-env}
      FAIRRAY_RUNS: s3://fairray/runs
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]
    depends_on:
      mlflow: {condition: service_healthy}

  worker:
    <<: *ray-node
    # Each container sees all of the machine's cores, so each is told its share.
    command: >-
      ray start --block --address=head:6379 --num-cpus=${STACK_WORKER_CORES:-1} --object-store-memory=1000000000
    deploy:
      replicas: ${STACK_WORKERS:-2}
    depends_on:
      head: {condition: service_healthy}

  mlflow:
    <<: *fairray
    command: >-
      mlflow server --host=0.0.0.0 --port=5000 --workers=1 --app-name=basic-auth
      --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri=postgresql+psycopg2://mlflow@database/mlflow
      --artifacts-destination=s3://fairray/mlflow
    environment:
      <<: *storage-client
      PGPASSWORD: ${STACK_DATABASE_PASSWORD:?run docker/make-env}
      MLFLOW_AUTH_CONFIG_PATH: /tmp/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_USERNAME: admin
      MLFLOW_AUTH_ADMIN_PASSWORD: ${STACK_MLFLOW_PASSWORD:?run docker/make-env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${STACK_MLFLOW_SESSION_KEY:?run docker/make-env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    configs: [{source: mlflow-auth, target: /tmp/mlflow-auth.ini}]
    networks: [default, records]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
    depends_on:
      database: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  database:
    image: postgres:18.1-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: ${STACK_DATABASE_PASSWORD:?run docker/make-env}
    volumes: ["database:/var/lib/postgresql"]
    networks: [records]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]

  storage:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # The master, volume server and filer ask for no key, so only the S3 gateway listens beyond the container.
    command: >-
      server -dir=. -ip=127.0.0.1 -master.peers=none -master.telemetry=false
      -master.volumePreallocate=false -master.volumeSizeLimitMB=1024 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *storage-key
    working_dir: /data
    volumes: ["storage:/data"]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *fairray
    restart: "no"
    command:
      - python
      - -c
      - |
        from pyarrow.fs import FileSystem
        storage, bucket = FileSystem.from_uri("s3://fairray?allow_bucket_creation=true")
        storage.create_dir(bucket)
    environment: *storage-client
    depends_on:
      storage: {condition: service_healthy}

configs:
  mlflow-auth:
    content: |
      [mlflow]
      default_permission = NO_PERMISSIONS
      database_uri = postgresql+psycopg2://mlflow@database/mlflow
      auth_cache_ttl_seconds = 60

networks:
  records: {internal: true}

volumes:
  cache:
  database:
  storage:
