# The demo's stream, scored with one container per worker, on PostgreSQL and an S3 server.
#   export EGOWATCH_SECRET=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yaml --profile cluster up --build --scale service=0

x-egowatch: &egowatch
  profiles: [cluster]
  image: egowatch
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    AWS_ACCESS_KEY_ID: egowatch
    AWS_SECRET_ACCESS_KEY: ${EGOWATCH_SECRET:-}
    AWS_EC2_METADATA_DISABLED: "true"
    EGOWATCH_CATALOGUE: postgresql://egowatch@postgres:5432/egowatch
    EGOWATCH_CONSOLE_TOKEN: ${EGOWATCH_SECRET:-}
    PGPASSWORD: ${EGOWATCH_SECRET:-}

x-worker: &worker
  <<: *egowatch
  # Separate output topics and consumer group, so that `service` can run at the same time.
  entrypoint:
    - egowatch
    - run
    - --bootstrap=kafka:19092
    - --topic-prefix=payments
    - --alerts-topic=payments.cluster-alerts
    - --rejects-topic=payments.cluster-rejects
    - --group=payments-cluster
    - --store=s3://egowatch/payments?scheme=http&endpoint_override=objects:8333&region=us-east-1
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    bucket:
      condition: service_completed_successfully
    postgres:
      condition: service_healthy
    topics:
      condition: service_completed_successfully

services:
  postgres:
    profiles: [cluster]
    image: postgres:17
    environment:
      POSTGRES_USER: egowatch
      POSTGRES_PASSWORD: ${EGOWATCH_SECRET:-}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=egowatch]
      interval: 5s
      retries: 24

  objects:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port requires credentials, so all other ports are bound to loopback.
    command:
      - server
      - -ip=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: egowatch
      AWS_SECRET_ACCESS_KEY: ${EGOWATCH_SECRET:-}
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  bucket:
    <<: *egowatch
    entrypoint: [python, -c]
    command:
      - |
        from pyarrow import fs
        server = "scheme=http&endpoint_override=objects:8333&region=us-east-1"
        system, bucket = fs.FileSystem.from_uri(f"s3://egowatch?{server}&allow_bucket_creation=true")
        system.create_dir(bucket)
    depends_on:
      objects:
        condition: service_healthy

  ingest:
    <<: *worker
    command: [--role=ingest]
    scale: 2

  graph:
    <<: *worker
    command: [--role=graph]
    scale: 2

  tabular:
    <<: *worker
    command: [--role=tabular]
    scale: 2

  train:
    <<: *worker
    command: [--role=train]

  alert:
    <<: *worker
    command: [--role=alert]
    scale: 2

  console:
    <<: *worker
    command: [--role=console, --http-host=0.0.0.0, --http-port=8700]
    ports: ["127.0.0.1:8700:8700"]

volumes:
  objects:
  postgres:
