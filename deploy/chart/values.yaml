# docs/installing.md has examples.

image:
  # Also the image of the Pods that run Terraform and workflows.
  repository: towpath-runner
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One project, trusted with all of the server's rights. With neither this nor `config`, only the controllers run.
repository:
  url: ""
  branch: ""
  interval: 30s

# Many projects: the content of the file for `serve --config`. A change needs no restart.
config: {}

# The admin token. With SQLite and no Secret, the server makes one in /data/token.
token:
  secret: ""
  key: token

# A Secret with a Postgres URL. With none, the history is SQLite on the volume.
database:
  secret: ""
  key: url

# More than one needs `database`, `token` and `logStore`.
replicas: 1

# s3://BUCKET/PREFIX, for workflows' logs. By default they are in the data folder.
logStore: ""

# The data folder's volume, which outlasts the release. With Postgres and `logStore` there is none.
persistence:
  size: 5Gi
  storageClass: ""
  existingClaim: ""

# Where people reach the server, for OIDC. By default, the Ingress.
publicUrl: ""

# Runs no server, but a Pod with its volume, rights and environment, for `towpath restore`.
maintenance: false

# NAME: text, or NAME: {secretKeyRef: …} and the like.
env: {}
# As in a container: [{secretRef: {name: git}}].
envFrom: []
# Secrets whose keys become files in /etc/towpath/secrets/NAME/.
secretVolumes: []
ssh:
  # A Secret that becomes ~/.ssh, with the keys known_hosts and id_ed25519.
  secret: ""
extraArgs: []

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: "2", memory: 1Gi}

serviceAccount:
  annotations: {}
rbac:
  create: true
  # A repository may declare anything, roles included. `towpath doctor` lists what narrower rules lack.
  rules:
    - apiGroups: ["*"]
      resources: ["*"]
      verbs: ["*"]

# It publishes the console, the API and the webhooks, but not /metrics or /readyz.
ingress:
  enabled: false
  host: ""
  className: ""
  # A Secret with the host's certificate. The Ingress needs this or `externalTls`.
  tlsSecret: ""
  # A load balancer in front holds the certificate, and refuses or redirects plain HTTP.
  externalTls: false
  annotations: {}

networkPolicy:
  enabled: false
  # Who may connect, beside the replicas: such as the Ingress controller and Prometheus.
  from: []
  # Rules for outgoing traffic, beside DNS and the replicas. With none, all is allowed.
  egress: []

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
priorityClassName: ""
nodeSelector: {}
affinity: {}
tolerations: []
