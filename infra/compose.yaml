# A trial on one machine. docs/kubernetes.md has the commands.
name: distrec

x-distrec: &distrec
  # All share MinIO's network, so that Ray stays on loopback and Prometheus has the config of `make stack`.
  network_mode: service:minio
  depends_on: [minio]
  read_only: true
  cap_drop: [ALL]
  volumes: [/tmp]
  environment:
    AWS_ENDPOINT_URL: http://127.0.0.1:9000
    AWS_ACCESS_KEY_ID: distrec
    AWS_SECRET_ACCESS_KEY: ${DISTREC_TOKEN:?set it to at least 16 random characters}
    DISTREC_TOKEN: ${DISTREC_TOKEN}

services:
  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    entrypoint: [sh, -c, mkdir -p /data/distrec && exec minio server /data]
    environment:
      MINIO_ROOT_USER: distrec
      MINIO_ROOT_PASSWORD: ${DISTREC_TOKEN}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes: [store:/data]
    ports: [127.0.0.1:8000:8000, 127.0.0.1:9000:9000, 127.0.0.1:9090:9090]

  ray:
    <<: *distrec
    build: {context: .., dockerfile: infra/training.Dockerfile}
    command: [distrec, head]
    shm_size: 4gb

  server:
    <<: *distrec
    build: {context: .., dockerfile: infra/serving.Dockerfile}
    command: [distrec, serve, s3://distrec/registry, --host=0.0.0.0, --wait]

  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: service:minio
    depends_on: [minio]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/distrec/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    secrets: [{source: token, target: /etc/prometheus/token}]

secrets:
  token: {environment: DISTREC_TOKEN}

volumes:
  store:
