images:
  # Build the first two from infra/, and push them where the cluster can pull them.
  training: ""
  serving: ""
  kubectl: registry.k8s.io/kubectl:v1.34.3
  pullPolicy: IfNotPresent
  pullSecrets: []

storage:
  # Each model's registry, runs and lists go to <uri>/<its key>/.
  uri: ""
  # For a store other than AWS S3.
  endpoint: ""
  region: us-east-1
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, set the identities below.
  existingSecret: ""
  # Annotations of the service accounts, for workload identity. The server only reads.
  trainingIdentity: {}
  servingIdentity: {}

# By a short key of your own. examples/ shows each field.
models: {}

retrain:
  timeZone: Etc/UTC
  # For a night's run with all its retries.
  deadlineSeconds: 21600
  retries: 2
  # How long a finished run's Ray cluster stays, for its logs.
  keepClusterSeconds: 60

# The key of a model to train once as a RayJob, outside its registry.
trainOnce: ""
# The key of a model for which a Ray cluster stays up, for `ray job submit`.
standingCluster: ""

ray:
  version: 2.61.0
  head:
    resources:
      requests: {cpu: 1, memory: 6Gi}
      limits: {memory: 6Gi}
    nodeSelector: {}
    tolerations: []
  # Pods for the data stages. Without GPU pods, they train too.
  data:
    minReplicas: 1
    maxReplicas: 4
    cpus: 4
    memory: 16Gi
    nodeSelector: {}
    tolerations: []
  # With maxReplicas above 0, training runs on these, one worker for each GPU.
  gpu:
    minReplicas: 0
    maxReplicas: 0
    gpus: 1
    cpus: 4
    memory: 32Gi
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

server:
  # A Secret whose key `token` is the bearer token. Without one, a token is generated.
  existingSecret: ""
  minReplicas: 2
  maxReplicas: 6
  targetCPUPercent: 70
  # How long a terminating server keeps accepting requests, while nodes and load balancers stop routing to it.
  drainSeconds: 10
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  ingress:
    className: ""
    annotations: {}

monitoring:
  # Needs the Prometheus Operator's resources.
  enabled: true
  # Labels by which your Prometheus selects monitors and rules.
  labels: {}

networkPolicy:
  enabled: true
  operatorNamespace: kuberay-system
  monitoringNamespace: monitoring
  # Namespaces that may call the servers, beside this one. Name your ingress controller's.
  clientNamespaces: []
