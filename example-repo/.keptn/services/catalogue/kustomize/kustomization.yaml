apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
# The ConfigMap's name ends in a hash of its files, so a new price rolls the Pods.
configMapGenerator:
  - name: catalogue
    files:
      - products.json
