image: busybox:1.35
replicas: 1
currency: USD
cart:
  maxItems: 10
  expiresAfter: 1h
resources:
  requests: {cpu: 10m, memory: 16Mi}
  limits: {cpu: 200m, memory: 64Mi}
