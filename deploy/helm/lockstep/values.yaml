# Built from the Dockerfile. No image is published.
image:
  repository: lockstep
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

replicas: 1

model:
  # A name on the Hugging Face hub, or a folder of the volume, as /models/FOLDER.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # auto, none, ngram, self, or a name or folder as above.
  draft: auto
  # Mounted at /models, such as {persistentVolumeClaim: {claimName: models}}. Default: an emptyDir.
  volume: {}
  # Whether each pod first fetches the newest version of every name. If not, the volume is a filled hub cache.
  download: true
  # A Secret with `token`, for gated models. Only the download sees it.
  hubTokenSecret: ""

# LoRA adapters to serve from the start, each a name or folder as above, such as {sql: maker/sql-lora}.
adapters: {}

# More flags of `lockstep serve`, such as {max-context: 8192, no-prefix-cache: true}.
flags: {}
logFormat: json
# For every container, such as [{name: HF_ENDPOINT, value: "https://mirror.example"}]. These replace the chart's own.
env: []

router:
  resources:
    requests: {cpu: 500m, memory: 512Mi}

workers:
  # The GPUs of one replica, with a rank on each. 0 runs on the CPU. Any more need the CUDA image.
  gpus: 0
  gpuResource: nvidia.com/gpu
  # The limit of /dev/shm, which NCCL needs with two GPUs or more. What it uses counts as the workers' memory.
  sharedMemory: 1Gi
  # On a CPU, the limits set the default number of threads and size of the KV cache.
  resources:
    requests: {cpu: "1", memory: 2Gi}

# A Secret with `keys`: the API keys, one to a line.
apiKeysSecret: ""

tls:
  # A Secret with `tls.crt` and `tls.key`. Both ports then speak only TLS.
  secret: ""
  # A Secret with `ca.crt`. Clients then need a certificate that it has signed,
  clientCaSecret: ""
  # and so do the probes and Prometheus: a Secret with their `tls.crt` and `tls.key`.
  probeSecret: ""

newWeights:
  # Mounted at /weights. Setting it lets a trainer load the folders below that, and adds the Service
  # NAME-pods, which lists every pod, ready or not.
  volume: {}
  # A Secret with `keys`, for the calls that load or upload weights and adapters, or pause. Required with
  # apiKeysSecret if the volume is set or the spool enabled.
  adminKeysSecret: ""

# Lets a trainer upload weights and adapters over gRPC, with no shared disk, and adds the Service NAME-pods too.
spool:
  enabled: false
  # The limit of each pod's emptyDir on its node's disk. It must hold the served upload and the next, in the
  # trainer's number type: 32768 suits 8 billion weights in bf16. Uploads may take 99% of it.
  sizeMiB: 32768

drain:
  # A pod that is deleted first takes new requests for this long, while proxies learn that it is leaving.
  delaySeconds: 5
  # Open requests then get this long to finish.
  seconds: 120

# The same ports serve in the pod and on the Service. "[::]" suits a cluster with IPv6.
listen: {host: 0.0.0.0, grpcPort: 50051, httpPort: 8000}

service:
  type: ClusterIP
  # Lets a client or proxy see every replica, and balance calls and not connections.
  headless: false
  # Default: grpc, or tls with TLS. Some gateways want kubernetes.io/h2c.
  grpcAppProtocol: ""
  annotations: {}

# An update needs room for one more replica. With no GPU to spare, swap the two numbers.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Scales on lockstep_waiting_requests and lockstep_open_requests, whichever asks for more replicas. An adapter
# must offer them through the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingRequestsPerReplica: 4
  openRequestsPerReplica: 64
  # A new replica is slow to load, so old ones are kept this long after the load has fallen.
  scaleDownSeconds: 600

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # Replaces the default with TLS: trust `ca.crt` of tls.secret, expect SERVICE.NAMESPACE.svc, show tls.probeSecret.
  tlsConfig: {}

pod:
  annotations: {}
  labels: {}
  serviceAccountName: ""
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []
  topologySpreadConstraints: []
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
