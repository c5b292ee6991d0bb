# An image made from deploy/Dockerfile, with your apps in /app. Nodes and the proxy both run it.
image: ""
imagePullSecrets: []

# What follows `hotdesk run`. The chart sets the hosts and the ports.
target: .
args: []

# A Secret whose entry `keys` has an API key on each line, which clients then need. So does
# Prometheus: the PodMonitor sends the entry `metrics`, which must be one of those keys.
apiKeySecret: ""

# For nodes, and for the container that imports the target to write the proxy's config.
env: []
volumes: []
volumeMounts: []

nodes:
  count: 2 # Without autoscaling.
  gpus: 1 # For each node.
  gpuResource: nvidia.com/gpu # Nodes with GPUs also tolerate the taint of this name.
  # Where NVIDIA's container runtime is not the default, as on k3s, set this to `nvidia`.
  runtimeClassName: ""
  # hotdesk reads its budget from the limits.
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  startSeconds: 900 # How long models may take to download and load.
  # Sets --drain-timeout: how long requests get to finish when a node stops, and how long streams get
  # on any replica that leaves. Without it each app has its own, and a node that stops gets 45 s.
  drainSeconds: null
  # With no GPU to spare for a new node, use maxSurge: 0 and maxUnavailable: 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  maxDisrupted: 1 # How many nodes may be evicted at once.
  nodeSelector: {}
  tolerations: []
  affinity: {}

proxy:
  # Each proxy gives each node all that it asks for, so a second one makes waits less even.
  count: 1
  serviceType: ClusterIP
  port: 80
  tlsSecret: "" # A secret of the type kubernetes.io/tls. Set `port` to 443 with it.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

autoscaling:
  engine: none # none, keda or hpa.
  minNodes: 1
  maxNodes: 8
  waitingPerNode: 2 # One node for this many waiting requests, in the proxy and in the nodes.
  # One node for this many requests, waiting or running. It keeps a fleet that is busy and has no
  # queue from shrinking. 0 leaves it out.
  ongoingPerNode: 0
  shrinkSeconds: 600 # After demand has been low for this long, one node goes in each such period.
  prometheus: "" # For keda: the URL of a Prometheus that scrapes these pods.

# Pods have prometheus.io/ annotations. The Prometheus operator needs this instead.
podMonitor:
  enabled: false
  labels: {}

clusterDomain: cluster.local
