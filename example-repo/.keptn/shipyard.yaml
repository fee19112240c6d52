apiVersion: spec.keptn.sh/0.2.3
kind: Shipyard
metadata:
  name: shipyard-shop
spec:
  stages:
    - name: dev
      sequences:
        - name: delivery
          tasks:
            - name: deployment
              properties:
                deploymentstrategy: direct
            - name: evaluation
              properties:
                timeframe: 8s # Short, for the demo. Give a real service minutes.
        - name: rollback
          triggeredOn:
            - event: dev.delivery.finished
              selector:
                match:
                  result: fail
          tasks:
            - name: rollback

    - name: hardening
      sequences:
        - name: delivery
          triggeredOn:
            - event: dev.delivery.finished
          tasks:
            - name: deployment
              properties:
                deploymentstrategy: direct
            - name: test # Runs the service's workflows/test.yaml, and fails without one.
              properties:
                path: /checkout

    - name: production
      sequences:
        - name: delivery
          triggeredOn:
            - event: hardening.delivery.finished
          tasks:
            - name: approval
              properties:
                pass: manual
                warning: manual
            - name: deployment
              properties:
                deploymentstrategy: direct
