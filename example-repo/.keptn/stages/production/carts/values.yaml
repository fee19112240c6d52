replicas: 2
cart:
  maxItems: 50
  expiresAfter: 72h
