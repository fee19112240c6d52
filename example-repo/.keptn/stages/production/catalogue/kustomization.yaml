apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # As it was at the version in metadata.yaml, not as it is on the branch.
  - ../../../services/catalogue/kustomize
replicas:
  - name: catalogue
    count: 2
