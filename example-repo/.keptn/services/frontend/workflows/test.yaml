# The smoke test. Every service that passes through hardening needs one.
steps:
  - name: fetch
    image: busybox:1.35
    runAsUser: 65534
    script: timeout 10 wget -q -O- "$TOWPATH_SERVICE_URL/"
    timeout: 1m
    retries: 2
