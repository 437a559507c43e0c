# A trial on processors: one model, retrained nightly on two workers, and one server.
images:
  training: example.com/distrec-training:0.1.0
  serving: example.com/distrec-serving:0.1.0

storage:
  uri: s3://shop/distrec
  endpoint: http://minio.minio:9000
  existingSecret: s3-credentials

models:
  shop:
    model: mabsrec
    events: s3://shop/events
    items: s3://shop/items.parquet
    schedule: "0 3 * * *"
    # Write every user's list after each promotion.
    lists: true
    # Any of distrec's settings.
    config:
      workers: 2

ray:
  data: {maxReplicas: 1, cpus: 2, memory: 8Gi}

server: {minReplicas: 1, maxReplicas: 2}
