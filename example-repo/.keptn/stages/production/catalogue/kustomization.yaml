apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # As it is at the version in metadata.yaml.
  - ../../../services/catalogue/kustomize
replicas:
  - name: catalogue
    count: 2
