# A demo: one Kafka broker, the service, and two months of generated payments in two minutes.
#   docker compose -f docker/compose.yaml up --build
name: egowatch

include: [compose.cluster.yaml]

x-egowatch: &egowatch
  image: egowatch
  build:
    context: ..
    dockerfile: docker/Dockerfile
  pull_policy: build
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    topics:
      condition: service_completed_successfully

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 30s
      retries: 12

  topics:
    image: apache/kafka:4.4.0
    entrypoint: [/opt/kafka/bin/kafka-topics.sh]
    command:
      - --bootstrap-server=kafka:19092
      - --create
      - --if-not-exists
      - --topic=payments.edges
      - --partitions=3
    depends_on:
      kafka:
        condition: service_healthy

  service:
    <<: *egowatch
    command:
      - run
      - --bootstrap=kafka:19092
      - --topic-prefix=payments
      - --store=store
      - --http-host=0.0.0.0
      - --http-port=9464
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["store:/data"]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:9464/readyz", timeout=5)
      interval: 10s
      start_period: 60s

  publisher:
    <<: *egowatch
    entrypoint: [sh, -ec]
    # The marker file `published` stops a second `up` from publishing the same events again.
    command:
      - |
        test -e published && exit
        python -c "from pathlib import Path; from egowatch.stream.synthetic import write_payments; write_payments(Path('payments'))"
        egowatch publish payments --bootstrap=kafka:19092 --topic-prefix=payments --speed=43200
        touch published
    volumes: ["publisher:/data"]

volumes:
  kafka:
  publisher:
  store:
