{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "towpath.metadata" . | nindent 2 }}
  {{- /* ingress-nginx and HAProxy redirect to HTTPS by themselves. GKE's controller and Traefik have to be told. */}}
  {{- $httpsOnly := dict "kubernetes.io/ingress.allow-http" "false" "traefik.ingress.kubernetes.io/router.tls" "true" }}
  {{- with mergeOverwrite (ternary dict $httpsOnly (empty $ingress.tlsSecret)) ($ingress.annotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- /* /metrics and /readyz need no token and name the projects, so they stay inside the cluster. */}}
          {{- range list "/" "/api" "/assets" "/healthz" "/oidc" "/p" "/sign-in" "/sign-out" "/webhook" }}
          - path: {{ . }}
            pathType: {{ ternary "Exact" "Prefix" (eq . "/") }}
            backend:
              service: {name: {{ $.Release.Name | quote }}, port: {name: http}}
          {{- end }}
{{- end }}
