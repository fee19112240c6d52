# yaml-language-server: $schema=schemas/shipyard.json
# The stages, in Keptn's format. Add one here and Towpath creates it.
apiVersion: spec.keptn.sh/0.2.3
kind: Shipyard
metadata:
  name: shipyard-PROJECT
spec:
  stages:
    - name: dev
      sequences:
        - name: delivery
          tasks:
            - name: deployment
