apiVersion: v1
kind: Service
metadata:
  name: catalogue
  labels:
    app.kubernetes.io/name: catalogue
spec:
  selector:
    app.kubernetes.io/name: catalogue
  ports:
    - name: http
      port: 80
      targetPort: http
