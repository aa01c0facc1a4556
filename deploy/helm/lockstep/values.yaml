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
  # The user that downloads. Under Istio's CNI set 1337, whose traffic needs no sidecar. 0: the pod's user.
  downloadUser: 0

# LoRA adapters to serve from the start, each a name or folder as above, such as {sql: maker/sql-lora}.
adapters: {}

# More flags of `lockstep serve`, such as {max-context: 8192, no-prefix-cache: true}.
flags: {}
logFormat: json
# For every container, such as [{name: HF_ENDPOINT, value: "https://mirror.example"}]. These replace the chart's own.
env: []

router:
  # Its memory request and limit, and its budgets for requests to match. 8192 suits the default budgets. 0: no limit.
  memoryMiB: 0
  resources:
    requests: {cpu: 500m, memory: 512Mi}

workers:
  # The GPUs of one pod, with a rank on each. 0 runs on the CPU. Any more need the CUDA image.
  gpus: 0
  gpuResource: nvidia.com/gpu
  # The limit of /dev/shm, which NCCL needs with two GPUs or more. What it uses counts as the workers' memory.
  sharedMemory: 1Gi
  # Their memory request and limit in one pod; docs/kubernetes.md says how to size it. 0: no limit.
  memoryMiB: 0
  # On a CPU, the limits set the default number of threads and size of the KV cache.
  resources:
    requests: {cpu: "1", memory: 2Gi}

# Makes each replica a group of pods, for a model that is larger than one host. Needs LeaderWorkerSet's controller.
leaderWorkerSet:
  enabled: false
  # The pods of a group. Each has workers.gpus ranks, and the first has the router too.
  hosts: 2
  # Required: a Secret with `key`, from `openssl rand -hex 32`. It protects the link, and must not change.
  linkKeySecret: ""
  linkPort: 50052
  # Of the LeaderWorkerSet, such as {leaderworkerset.sigs.k8s.io/exclusive-topology: rack}.
  annotations: {}

# A Secret with `keys`: the API keys, one to a line. Running pods take up changes of keys, certificates and callers.
apiKeysSecret: ""

callers:
  # The weight and limits of every caller, such as {open_requests: 256, tokens_per_minute: 1000000},
  default: {}
  # and of those that differ, by name, such as {chat: {weight: 4}}.
  named: {}
  # In place of both: a ConfigMap of your own, with the file for --callers-file as `callers.json`.
  configMap: ""
  # Take the caller from this header. Only for one that a gateway or mesh sets on every request.
  header: ""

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

# For a gateway with the Gateway API's inference extension. The pool has each replica's HTTP port.
inferencePool:
  enabled: false
  endpointPicker:
    # Required: the Service of an endpoint picker in this namespace, such as llm-d's.
    service: ""
    port: 9002
    # While the picker is down, FailOpen lets the gateway choose a replica, and FailClose drops requests.
    failureMode: FailOpen
  # An HTTPRoute to the pool, if there are parentRefs, such as [{name: inference-gateway}].
  route:
    parentRefs: []
    hostnames: []
    # Prefixes. "/" would expose the metrics, and the calls that pause or load weights.
    paths: [/v1]
    # For a whole reply. 0s is no limit, and "" leaves the field out, for gateways that lack it.
    timeout: 0s

# Each pod publishes what its prefix cache holds, for llm-d. Whoever reaches these ports can read prompts.
kvEvents:
  enabled: false
  port: 5557
  # For subscribers that have missed events. 0: none.
  replayPort: 5558

# An update needs room for one more replica. With no GPU to spare, swap the two numbers.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Scales on lockstep_waiting_requests and lockstep_open_requests, whichever asks for more replicas. They come
# from KEDA, or else from an adapter for the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingRequestsPerReplica: 4
  openRequestsPerReplica: 64
  # A new replica is slow to load, so old ones are kept this long after the load has fallen.
  scaleDownSeconds: 600
  keda:
    # Setting it makes a ScaledObject in place of the HorizontalPodAutoscaler.
    prometheusUrl: ""
    # What picks this release's series, such as 'job="chat"'. Default: the labels that serviceMonitor gives them.
    labels: ""
    # Added to both triggers, such as {authenticationRef: {name: prometheus}, metadata: {authModes: bearer}}.
    trigger: {}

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
