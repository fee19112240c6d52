{{- define "towpath.selector" -}}
app.kubernetes.io/name: towpath
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The name, namespace and labels of an object. More labels may follow. */}}
{{- define "towpath.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "towpath.selector" . | nindent 2 }}
{{- end }}

{{/* A server that pruned itself would stop halfway, with nobody left to finish or to undo it. */}}
{{- define "towpath.stays" -}}
towpath.dev/prune: never
{{- end }}

{{- define "towpath.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Not empty if the data folder holds more than caches. */}}
{{- define "towpath.hasVolume" -}}
{{- if not (and .Values.database.secret .Values.logStore) }}true{{ end }}
{{- end }}

{{- define "towpath.check" -}}
{{- $several := gt (int .Values.replicas) 1 }}
{{- if and .Values.config .Values.repository.url }}
  {{- fail "set `repository.url` for one project or `config` for many, not both" }}
{{- else if and $several (not .Values.database.secret) }}
  {{- fail "SQLite has one replica: set `database.secret` to a Secret with a Postgres URL" }}
{{- else if and $several (not .Values.logStore) }}
  {{- fail "several replicas need a shared `logStore`, such as s3://BUCKET/PREFIX" }}
{{- else if not (or (include "towpath.hasVolume" .) .Values.token.secret) }}
  {{- fail "a server with no volume needs `token.secret`, a Secret with the admin token" }}
{{- else if and .Values.ingress.enabled (not .Values.ingress.host) }}
  {{- fail "the Ingress needs `ingress.host`" }}
{{- else if and .Values.ingress.enabled (not .Values.ingress.tlsSecret) (not .Values.ingress.externalTls) }}
  {{- fail "tokens must not travel over plain HTTP: set `ingress.tlsSecret`, or `ingress.externalTls: true` if a load balancer in front holds the certificate" }}
{{- end }}
{{- end }}

{{- define "towpath.env" -}}
{{- $env := dict "HOME" "/home/towpath" "TOWPATH_RUNNER_IMAGE" (include "towpath.image" .) }}
{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
  {{- $_ := set $env "TOWPATH_PUBLIC_URL" (printf "https://%s" $ingress.host) }}
{{- end }}
{{- with .Values.publicUrl }}{{ $_ := set $env "TOWPATH_PUBLIC_URL" . }}{{ end }}
{{- with .Values.logStore }}{{ $_ := set $env "TOWPATH_LOG_STORE" . }}{{ end }}
{{- if .Values.database.secret }}{{ $_ := set $env "TOWPATH_PEER_URL" "http://$(POD_IP):8080" }}{{ end }}
{{- range $name, $from := dict "TOWPATH_TOKEN" .Values.token "TOWPATH_DATABASE_URL" .Values.database }}
  {{- if $from.secret }}{{ $_ := set $env $name (dict "secretKeyRef" (dict "name" $from.secret "key" $from.key)) }}{{ end }}
{{- end }}
{{- range $name, $value := .Values.env }}{{ $_ := set $env $name $value }}{{ end -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- range $name, $value := $env }}
- name: {{ $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}
