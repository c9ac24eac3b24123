# With these defaults, gpuvigil only watches. docs/install.md explains each feature.

# Required: what you built from deploy/Containerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
# The names of Secrets in the release's namespace.
imagePullSecrets: []

# For every object.
commonLabels: {}
# For every pod. `watch`, `agent` and `webhook` can each have their own.
podLabels: {}
podAnnotations: {}
# Not for the agent. It uses `agent.affinity`, in addition to `agent.nodes`.
affinity: {}

# Where dcgm-exporter, the hostengine and the driver run. Logs can be read and pods deleted only
# there. Empty means anywhere.
exporterNamespaces: []
# The labels of your exporter pods, if they are not the usual ones.
exporterLabels: {}
# Make the API server refuse actions that gpuvigil must never take. Needs Kubernetes 1.30.
admissionPolicies: true

# A policy (docs/policy.md): its keys, or its text, as from --set-file policy=policy.yaml.
# The watch and the agents reload it within about a minute, with no restart.
policy: null

watch:
  # With more than one, the leader acts and the others are standbys.
  replicas: 1
  # A URL. With it, the watch also proves that Prometheus has each GPU.
  prometheus: ""
  # Where alerts link to: /runbook of the watch behind your Ingress, or a copy of docs/alerts.md.
  # Empty means the watch's Service, which opens only from inside the cluster's network.
  runbookUrl: ""
  # Let the watch create Events in every namespace, to tell a pod's owner that its GPU has failed.
  podEvents: true
  # A Secret with the key `token`. With that token, the watch's pages show workloads and serials
  # to clients other than `kubectl port-forward`.
  tokenSecret: ""
  extraArgs: []
  env: []
  volumes: []
  volumeMounts: []
  # The request is enough for 2,000 nodes with agents: see docs/benchmarks.md.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# Restart hostengines and exporters where that helps.
repair:
  enabled: false

# Keep new work off broken GPUs. It acts on what the agent reports.
quarantine:
  enabled: false
  # Accept that with admissionPolicies off, the watch's token can change any node.
  withoutAdmissionPolicies: false

# Drain a quarantined node, reboot it, test it, and return it to service. See docs/remediation.md.
remediate:
  enabled: false
  # Pods may be evicted only in these namespaces, and any other is waited for. Empty means anywhere.
  namespaces: []

# A privileged pod on each GPU node, which reports faults.
agent:
  enabled: false
  # Replace dcgm-exporter. This adds pod labels and a Service.
  asExporter: false
  # Lets NVML tell which pod a process is in. --kubernetes-virtual-gpus needs it for each pod's share.
  hostPID: false
  # The text of a counters file. Empty means dcgm-exporter's default fields.
  counters: ""
  # It runs on the nodes that match any one of these.
  nodes:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
    - {key: nvidia.com/gpu.count, operator: Exists}
    - {key: nvidia.com/gpu.product, operator: Exists}
    - {key: gpuvigil/expect-gpus, operator: Exists}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
    - {key: k8s.amazonaws.com/accelerator, operator: Exists}
    - {key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
    - {key: kubernetes.azure.com/dcgm-exporter, operator: In, values: [enabled]}
    - {key: karpenter.azure.com/sku-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: accelerator, operator: In, values: [nvidia]}
  # Folders on the host.
  stateDir: /var/lib/gpuvigil
  kubeletDir: /var/lib/kubelet
  extraArgs: []
  env: []
  volumes: []
  volumeMounts: []
  # It tests only the server, so it passes with a broken driver.
  livenessProbe:
    httpGet: {path: /health, port: metrics}
    timeoutSeconds: 10
    failureThreshold: 6
  # It takes about 30 MiB with a fake NVML. The rest is room for the real one and for stuck workers.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  tolerations:
    - operator: Exists
  # Empty means the chart's own class, which is high and preempts nothing.
  priorityClassName: ""

# Add the gate and the probes to the GPU Operator's pods.
webhook:
  enabled: false
  operatorNamespace: gpu-operator
  # A Secret in the operator's namespace that can pull the image. Empty means imagePullSecrets.
  gatePullSecret: ""
  # Any of device-plugin, feature-discovery and mig-manager.
  alsoGate: []
  # Without it, the chart or the webhook makes a certificate, which is kept through upgrades.
  certManager:
    enabled: false
    # Empty means a self-signed one.
    issuerRef: {}
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# These two need the Prometheus Operator, and the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

uninstall:
  # auto, always or never. With auto, the Job is left out where nothing would run it as a hook.
  job: auto
  # Also remove the taints and cordons of GPUs that are still faulty.
  liftMarks: false
