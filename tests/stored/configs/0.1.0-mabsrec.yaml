columns:
  user_id: null
  session_id: null
  item_id: null
  catalogue_id: null
  timestamp: null
  event_type: null
  rating: null
  text: null
  headline: null
  propensity: null
  categories: null
  brand: null
  title: null
  available: null
  released: null
read:
  time_format: null
  time_unit: null
  encoding: null
  items_encoding: null
  header: null
  items_header: null
  quotes: true
  category_separator: null
model: mabsrec
out: runs/shop
overwrite: false
preset: default
engine: auto
workers: 1
device: auto
precision: auto
seed: 0
epochs: 100
patience: 3
refit: true
rerank: true
exclude_seen: auto
data:
  events: events.csv
  items: null
  since: null
  until: null
  window: null
  cache: null
  shard_rows: 2000000
  rows_at_once: 32000000
split:
  by: user
  fold: 0
  test_file: null
  test: true
  share: 0.1
  scored: null
  ties: file
  seed: 0
events:
  targets: []
  ignore: []
  lead_hours: 24.0
network:
  width: 128
  blocks: 1
  heads: 1
  dropout: 0.5
  window: 50
  causal: true
  views: all
  fusion: gates
  popular_share: 0.5
  personal_share: 0.5
  categories: true
  titles: true
  cosine: 12.0
  decay: 0.25
  samples: 1536
  sparse: auto
  index: auto
  ahead: 0.7
graph:
  kind: neighbours
  reach: 20
  kept: 100
  edges: 64000000
  neighbours: 32
  layers: 2
  keep_own: false
  dropout: 0.0
ranker:
  candidates: 150
  rows: 40000
  novelty: 0.2
rating:
  scale: null
sentiment:
  use: true
  model: null
  folds: 5
  width: 16
  dropout: 0.5
  tokens: 384
  epochs: 20
combination:
  fill: auto
  epsilon: auto
  mu: auto
  iota: auto
  least_reviews: 3
propensity:
  kind: dynamic
  sample: null
  strength: auto
  robust: true
  clip: 30.0
  measure: auto
predictor:
  kind: factors
  rank: 16
  age: true
  drift: true
  implicit: true
  regularisation: auto
optimiser:
  learning_rate: 0.002
  batch: 1024
  average: 0.995
ray:
  address: null
  zero: 0
checkpoint:
  seconds: 600.0
gate:
  least_users: 30
  least_size: 0.8
  least_day: 0.6
registry:
  uri: null
  lists: null
  list_length: 10
  keep: 5
  cold_every: 7
monitoring:
  port: null
  host: 127.0.0.1
tracking:
  mlflow: null
  tensorboard: null
