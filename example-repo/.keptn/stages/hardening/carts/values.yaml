# Large, short-lived carts, for load tests.
cart:
  maxItems: 500
  expiresAfter: 5m
