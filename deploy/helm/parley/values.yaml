# docs/kubernetes.md explains these. The folder examples/ has settings for 8B and 70B models.

images:
  # Built from deploy/Dockerfile.*, and pushed to a registry of yours.
  gateway: parley-gateway:0.2.0
  worker: parley-worker:0.2.0
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # Required: a Hugging Face name, or a folder under /models.
  source: ""
  # What clients call it. Empty: the source.
  name: ""
  # Any volume source. It is mounted at /models, and downloads go to /models/huggingface.
  # Empty: an emptyDir, so that each pod downloads the model.
  volume: {}
  readOnly: false
  # A Secret with the key `token`, for gated models.
  hubTokenSecret: ""

store:
  # A Secret with the key `url`: postgresql://... Required for more than one replica.
  postgresSecret: ""
  # Without it, SQLite on a volume that outlives the release.
  sqlite:
    size: 10Gi
    storageClass: ""

# One of tokensSecret, clientCaSecret and insecure is required.
access:
  # A Secret with the key `tokens`: a tenant and its token on each line.
  tokensSecret: ""
  # A kubernetes.io/tls Secret, for both of the gateway's APIs.
  tlsSecret: ""
  # A Secret with the key `ca.crt`. Clients then need a certificate from it.
  clientCaSecret: ""
  insecure: false

internal:
  # A Secret with the keys `gateway` and `ranks`. Empty: the chart makes one, and keeps it across
  # upgrades. Set it if you render with `helm template`, which would make a new one each time.
  secret: ""
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between gateways and workers. The
  # certificate must have the name in tlsName, and be good for both servers and clients.
  tlsSecret: ""
  tlsName: parley-worker

gateway:
  replicas: 2
  # How long running calls may go on when a pod is stopped.
  drainSeconds: 60
  # More flags, without their dashes. A list repeats its flag.
  flags: {}
  env: []
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  service:
    type: ClusterIP
    annotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  replicas: 1
  device: cuda
  # The GPUs, or CPU ranks, of one replica.
  tensorParallel: 1
  # More than 1 divides a replica's ranks evenly among the pods of a LeaderWorkerSet.
  podsPerReplica: 1
  # How long a pod may take to download, load and check its model.
  startupSeconds: 1800
  # Replies that take longer move to another replica.
  drainSeconds: 60
  # With a spare replica's GPUs, {maxSurge: 1, maxUnavailable: 0} keeps the full capacity.
  rollout: {maxSurge: 0, maxUnavailable: 1}
  flags:
    # It counts towards the pod's memory.
    kv-host-mib: 8192
  env: []
  # For each pod. The chart adds the GPUs.
  resources:
    requests: {cpu: "4", memory: 24Gi}
  gpuResource: nvidia.com/gpu
  # /dev/shm, through which NCCL's ranks talk.
  sharedMemory: 2Gi
  # IPC_LOCK for InfiniBand.
  capabilities: []
  volumes: []
  volumeMounts: []
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

# It needs an adapter that serves the two gauges as pod metrics. worker.replicas is the least.
autoscaling:
  enabled: false
  maxReplicas: 4
  # Averages over the replicas. The second keeps a busy fleet whose queue is empty from shrinking.
  queuedRequests: 4
  runningRequests: 64
  scaleDownSeconds: 600

networkPolicy:
  enabled: true
  # Who may call the gateways. By default, this namespace.
  clients:
    - podSelector: {}
  # Who may read metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Egress rules for the store and the model hub. Empty: workers may connect anywhere.
  workerEgress: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # What your Prometheus selects them by.
  labels: {}
  interval: 15s

# "[::]" in a cluster with only IPv6.
listenHost: 0.0.0.0
serviceAccountAnnotations: {}
