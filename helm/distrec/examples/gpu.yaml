# Eight GPUs on two nodes, which are asked for only while a run trains.
images:
  training: example.com/distrec-training:0.1.0
  serving: example.com/distrec-serving:0.1.0

storage:
  uri: s3://shop/distrec
  trainingIdentity:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/distrec-write
  servingIdentity:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/distrec-read

models:
  shop:
    model: mabsrec
    events: s3://shop/events
    items: s3://shop/items.parquet
    schedule: "0 3 * * *"
    lists: true
    # The server reads this again whenever it changes.
    available: s3://shop/stock.csv
    ingress: {host: recommend.example.com, tlsSecret: recommend-tls}
    config:
      data: {window: 180}
      optimiser: {batch: 8192}
  ratings:
    model: sctd
    events: s3://shop/reviews
    schedule: "30 5 * * *"

retrain: {timeZone: Europe/Berlin}

trainOnce: ratings
standingCluster: shop

ray:
  data: {maxReplicas: 8}
  gpu: {maxReplicas: 2, gpus: 4, cpus: 16, memory: 128Gi}

networkPolicy:
  clientNamespaces: [ingress-nginx]
